"""The functions of `lsaccel.nn.functional` beside PyTorch's, and gated linear attention beside softmax attention."""
