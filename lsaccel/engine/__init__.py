"""Runs described models in PyTorch: packing, flat buffers, CUDA graphs, training steps and decoding. Internal."""
