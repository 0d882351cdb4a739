"""Hooks into fairseq's trainer: `--bf16` without a TPU, and packing a batch before it moves."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch
from fairseq import options
from fairseq.trainer import Trainer


def install() -> None:
    if "_lsaccel_trainer" in vars(Trainer):
        return
    Trainer._lsaccel_trainer = True
    _free_bf16_from_tpu()
    stock_prepare = Trainer._prepare_sample

    @functools.wraps(stock_prepare)
    def _prepare_sample(trainer: Any, sample: Any, is_dummy: bool = False) -> Any:
        if isinstance(sample, dict) and sample and hasattr(trainer.get_criterion(), "pack"):
            sample = dict(sample)
            trainer.get_criterion().pack(trainer.model, sample)
        return stock_prepare(trainer, sample, is_dummy)

    Trainer._prepare_sample = _prepare_sample


def _free_bf16_from_tpu() -> None:
    """Stock reads `--bf16` as `--bf16 --tpu`. That stays so only where XLA is the one accelerator."""
    stock_parse = options.parse_args_and_arch

    @functools.wraps(stock_parse)
    def parse_args_and_arch(parser: Any, input_args: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = stock_parse(parser, input_args, *args, **kwargs)
        parsed = result[0] if isinstance(result, tuple) else result
        if getattr(parsed, "bf16", False) and (torch.cuda.is_available() or not importlib.util.find_spec("torch_xla")):
            parsed.tpu = parser.parse_known_args(input_args)[0].tpu
        return result

    options.parse_args_and_arch = parse_args_and_arch
