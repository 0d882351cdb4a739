"""Joins fairseq's trainer: the update, its optimizer, its batches and its ranks."""
