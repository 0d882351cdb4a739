"""Converts fairseq's Transformer modules, and describes them to the engine."""
