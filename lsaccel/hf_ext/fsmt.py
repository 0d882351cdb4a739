"""transformers trains FSMT wrongly, and `lsaccel export` writes a post-norm model as FSMT."""

from __future__ import annotations

from typing import Any

import torch

from lsaccel.hf_ext.inputs import IGNORED


def mend_batch(model: torch.nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """For FSMT, the batch with which it computes the loss that other models do.

    Its way to make the decoder's input turns the ignored labels into padding, which the loss then counts. Without
    that input it feeds the decoder the source.
    """
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) != "fsmt" or "labels" not in inputs:
        return inputs
    labels = inputs["labels"].masked_fill(inputs["labels"] == config.pad_token_id, IGNORED)
    shifted = model.prepare_decoder_input_ids_from_labels(labels.clone())  # type: ignore[operator]
    return {"decoder_input_ids": shifted, **inputs, "labels": labels}
