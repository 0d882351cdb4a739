"""Write a trained fairseq model in the formats of other libraries."""
