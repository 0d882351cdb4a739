"""What fine-tuning with few trained weights needs: low-rank adapters, and frozen weights in 4 bits."""
