"""Gated linear attention beside softmax attention, by sequence length."""
