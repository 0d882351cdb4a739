"""Decides whether fused code may stand in for a toolkit's own."""
