"""Raw text in and out: reading it, preparing it for fairseq, and translating it."""
