"""CUDA C++ sources and the run-time compiler. Internal."""
