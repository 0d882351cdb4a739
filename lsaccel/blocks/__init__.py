"""Transformer layers, forward and backward, written once for every framework. Internal."""
