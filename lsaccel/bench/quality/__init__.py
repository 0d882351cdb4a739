"""Training time to the same BLEU, with Adam and with Muon."""
