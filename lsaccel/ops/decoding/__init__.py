"""The ops of a decoding step, and of beam search."""
