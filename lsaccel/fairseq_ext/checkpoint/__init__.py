"""What lsaccel adds to fairseq's checkpoints, and their export."""
