"""Generation: fairseq's beam search on the engine, and BLEU during validation."""
