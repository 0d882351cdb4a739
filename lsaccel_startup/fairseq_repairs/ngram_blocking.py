"""``--no-repeat-ngram-size``, which blocks nothing unless fairseq's CUDA extension was built.

The Python version takes a hypothesis' last tokens from the end of its buffer, where there is only padding.
"""

from __future__ import annotations

from typing import Any


def repair() -> None:
    from fairseq.ngram_repeat_block import NGramRepeatBlock

    stock_call = NGramRepeatBlock.__call__

    def call(blocker: Any, tokens: Any, lprobs: Any, bsz: int, beam_size: int, step: int) -> Any:
        so_far = tokens if blocker.use_extension else tokens[:, : step + 1]
        return stock_call(blocker, so_far, lprobs, bsz, beam_size, step)

    NGramRepeatBlock.__call__ = call  # TorchScript could not compile a replacement of `forward`
