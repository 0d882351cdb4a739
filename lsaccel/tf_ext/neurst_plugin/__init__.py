"""The fused models, criterion and optimizer in NeurST. Importing `lsaccel.tf_ext` after NeurST registers them."""
