"""The update rules. Each keeps the state of some parameters in one flat buffer, and launches their update."""
