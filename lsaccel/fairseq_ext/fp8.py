"""`--lsaccel-fp8`: what it needs of a run, and the updates that use it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from lsaccel.engine.run import fp8
from lsaccel.errors import UserError
from lsaccel.fairseq_ext.model.convert import fused_layers
from lsaccel.fairseq_ext.model.layers import forward_obstacle

logger = logging.getLogger("lsaccel")


def check_run(cfg: Any, model: torch.nn.Module) -> None:
    """Refuses a run that cannot use FP8, and logs the size of batch from which this model does."""
    common = cfg.common
    device = torch.device("cuda" if torch.cuda.is_available() and not common.cpu else "cpu")
    if not (common.fp16 or common.bf16 or (common.amp and device.type == "cuda")):
        raise UserError("--lsaccel-fp8 needs 16 bits around its products. Add --fp16 or --bf16, or --amp on a GPU.")
    fp8.check_support(device, torch.float16)
    layers = [layer for layer in fused_layers(model) if forward_obstacle(layer) is None]
    if not layers:
        raise UserError(
            "--lsaccel-fp8 needs fused layers, and this model has none; the log's line on the model says why."
        )
    rows = min(fp8.least_rows(layer.fc1.out_features, layer.fc1.in_features, fused=True) for layer in layers)
    if rows > (cfg.dataset.max_tokens or fp8.NEVER - 1):
        gain = "at any size of batch" if rows == fp8.NEVER else f"below {rows:,} tokens in a batch"
        logger.warning("FP8: this model's feed-forward products would gain nothing %s, so they stay in 16 bits", gain)
    else:
        logger.info(
            "FP8: in each product that gains by it, which the feed-forward ones do from %d tokens a batch", rows
        )


@contextlib.contextmanager
def updating() -> Iterator[None]:
    with fp8.enabled() as usage:
        yield
    if not usage.passes:
        raise UserError("--lsaccel-fp8 cannot apply, because this update ran none of the fused layers with gradients.")
