"""One module per op: checks, launch geometry and a NumPy reference. Internal."""
