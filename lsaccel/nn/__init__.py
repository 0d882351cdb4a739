"""Fused Transformer modules for PyTorch."""
