"""The time of `SequenceGenerator` for one batch, with random weights and a fixed length. A task for a worker."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
import types
from typing import Any

import torch
from fairseq.data import Dictionary, data_utils
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY
from fairseq.sequence_generator import SequenceGenerator

from lsaccel.bench.generation.cells import BEAM, SOURCE_TOKENS, TARGET_TOKENS, Cell
from lsaccel.bench.harness import timing
from lsaccel.bench.training.workload import DTYPES
from lsaccel_startup.fairseq_repairs import strip_weight_copies

_REPEATS = 3


def rehearse(cell: Cell) -> None:
    _generator(cell._replace(size=0)).generate(None, _batch(cell))


def measure(cell: Cell) -> dict[str, Any]:
    generator, batch, seconds = _generator(cell._replace(size=0)), _batch(cell), []
    for _ in range(1 + _REPEATS):
        timing.synchronize()
        began = time.perf_counter()
        generator.generate(None, batch)
        timing.synchronize()
        seconds.append(time.perf_counter() - began)
    return {"seconds": statistics.median(seconds[1:]), "repeats": seconds[1:]}


@functools.cache
def _generator(cell: Cell) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make stock pay for each new shape
    torch.manual_seed(0)
    dictionary, shape = Dictionary(), cell.model
    while len(dictionary) < cell.vocabulary:
        dictionary.add_symbol(str(len(dictionary)))
    args = argparse.Namespace(share_all_embeddings=True, **shape.fairseq_sizes())
    ARCH_CONFIG_REGISTRY[shape.arch](args)
    task = types.SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    with timing.device():
        model = strip_weight_copies(ARCH_MODEL_REGISTRY[shape.arch].build_model(args, task))
    model.to(timing.device(), getattr(torch, DTYPES[cell.precision]))
    if cell.system == "lsaccel":
        from lsaccel.fairseq_ext import activate
        from lsaccel.fairseq_ext.model.convert import fuse_model

        activate()
        fuse_model(model)
    return SequenceGenerator([model], dictionary, beam_size=BEAM, max_len_b=TARGET_TOKENS, min_len=TARGET_TOKENS)


def _batch(cell: Cell) -> dict[str, Any]:
    lengths = torch.tensor([SOURCE_TOKENS[2 * index >= cell.size] for index in range(cell.size)])
    special, generator = Dictionary(), torch.Generator().manual_seed(0)
    rows = [
        torch.randint(special.nspecial, cell.vocabulary, (length,), generator=generator) for length in lengths.tolist()
    ]
    tokens = data_utils.collate_tokens(rows, special.pad(), left_pad=True)
    return {"net_input": {"src_tokens": tokens.to(timing.device()), "src_lengths": lengths.to(timing.device())}}
