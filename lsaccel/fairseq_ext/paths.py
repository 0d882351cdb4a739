"""The log lines that say which path a run takes. Each is written once."""

from __future__ import annotations

import functools
import logging

import torch

from lsaccel.engine.backend import backend_for
from lsaccel.engine.graphs.capture import capturer_for

logger = logging.getLogger("lsaccel")


def report_device(device: torch.device) -> None:
    """Logs whether kernels or references will run. On a GPU it fails now if CuPy is missing or wrong."""
    backend_for(torch.empty(0, device=device))
    if device.type == "cuda":
        logger.info("running fused CUDA kernels on %s", torch.cuda.get_device_name(device))
    else:
        logger.info("running the CPU path: the same layers on reference ops")


def report_precision(device: torch.device, fp16: bool, fp32: bool) -> None:
    if device.type == "cpu" and fp16:
        logger.warning("--fp16 is many times slower than fp32 on most CPUs: drop it without a GPU")
    if device.type == "cuda" and fp32 and (major := torch.cuda.get_device_capability(device)[0]) >= 7:
        flag = "--bf16" if major >= 8 else "--fp16"
        logger.info(
            "fp32 leaves this card's tensor cores idle: %s trains Transformer-big 9 times as fast on an H100", flag
        )


@functools.cache
def whole_step(device: torch.device) -> None:
    logger.info("path: model and loss run as one step, %s", _graphs(device))


@functools.cache
def stages(device: torch.device, reason: str) -> None:
    logger.info(
        "path: the encoder and the decoder run as stages, %s, because %s. That costs the work on padding",
        _graphs(device),
        reason,
    )


@functools.cache
def outside_graphs(what: str, reason: str) -> None:
    logger.warning("%s runs without CUDA graphs, which on a GPU takes up to 10 times as long: %s", what, reason)


def layers_alone(owner: str) -> None:
    """A converted encoder or decoder has given its own reason for calling a layer. Any other caller is the reason."""
    if not outside_graphs.cache_info().currsize:
        outside_graphs(owner, "it calls its layers itself")


@functools.cache
def left_to_stock(what: str, cost: str, reason: str) -> None:
    logger.info("%s: left as stock, which costs %s (%s)", what, cost, reason)


def _graphs(device: torch.device) -> str:
    if capturer_for(device) is not None:
        return "replayed from CUDA graphs"
    return "without graphs, as asked" if device.type == "cuda" else "which a GPU would replay from graphs"
