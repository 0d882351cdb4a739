"""Generation, and the epochs that validate with it, beside stock fairseq."""
