"""CUDA graphs: capturing them, and keeping them by capacity."""
