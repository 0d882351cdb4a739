"""Generation in fairseq, and the epochs that validate with it."""
