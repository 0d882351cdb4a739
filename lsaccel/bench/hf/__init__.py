"""The benchmark of Hugging Face transformers: its own trainer and `generate`, beside lsaccel's."""
