"""Runs a description: launched kernel by kernel, or replayed from graphs."""
