"""Each kernel's time beside PyTorch's."""
