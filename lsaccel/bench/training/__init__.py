"""Words per second of training, in each toolkit."""
