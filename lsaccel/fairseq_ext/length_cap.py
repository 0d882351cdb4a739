"""A length cap for each sentence. fairseq's own follows the longest source in the batch."""

import math

import torch
from fairseq.data import Dictionary
from fairseq.search import BeamSearch, Sampling, Search


class Capped(Search):
    """Makes a search end each translation where fairseq would if the sentence were alone in its batch.

    Its generator must have `should_set_src_lengths` on.
    """

    def __init__(self, dictionary: Dictionary, max_len_a: float, max_len_b: int, *settings: float) -> None:
        super().__init__(dictionary, *settings)
        self.max_len_a, self.max_len_b = max_len_a, max_len_b

    def caps(self, src_lengths: torch.Tensor) -> torch.Tensor:
        """The most tokens before the end mark. fairseq's `src_lengths` leave out the source's own end mark."""
        return (self.max_len_a * (src_lengths + 1) + self.max_len_b).long()

    def step(
        self,
        step: int,
        lprobs: torch.Tensor,
        scores: torch.Tensor | None,
        prev_output_tokens: torch.Tensor | None = None,
        original_batch_idxs: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if step >= self.max_len_b:
            must_end = (step >= self.caps(self.src_lengths))[:, None, None]
            lprobs[:, :, : self.eos].masked_fill_(must_end, -math.inf)
            lprobs[:, :, self.eos + 1 :].masked_fill_(must_end, -math.inf)
        return super().step(step, lprobs, scores, prev_output_tokens, original_batch_idxs)


class PerSentenceCap(Capped, BeamSearch):
    """Beam search with such a cap."""


class CappedSampling(Capped, Sampling):
    """Its `settings` are top-k and top-p."""
