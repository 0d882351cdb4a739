"""Measures one cell: `Seq2SeqTrainer.train` with its data loader and logging, `generate`, or the limit."""

from __future__ import annotations

import logging
from typing import Any

import torch
import transformers

from lsaccel import hf_ext
from lsaccel.bench.harness import timing, turn
from lsaccel.bench.hf import sharded
from lsaccel.bench.hf.batches import Collator, Example, batches_for, count_tokens
from lsaccel.bench.hf.jobs import JOBS, HfCell
from lsaccel.bench.hf.models import build_model, layers_of, model_for
from lsaccel.bench.training import products
from lsaccel.bench.training.workload import DTYPES

_LOADER_WORKERS = 4  # at 128 sentences, transformers' collator takes longer than a fast update does
_MOST_PASSES = 1000


def measure(cell: HfCell) -> dict[str, Any]:
    """`warnings` holds whatever lsaccel said that it left to stock."""
    torch.backends.cuda.enable_cudnn_sdp(cell.shape.frames > 0)  # it plans for each shape, which pays only for clips
    (largest, *batches), job, warnings = batches_for(cell), JOBS[cell.job], list[str]()
    if cell.system == "limit":
        return _limit(cell, batches)

    def note(record: logging.LogRecord) -> bool:
        warnings.extend([record.getMessage()] * (record.levelno >= logging.WARNING))
        return True

    logging.getLogger("lsaccel").addFilter(note)
    timing.start_device()
    turn.claim(cell.gib)
    model = model_for(job, cell.shape, timing.device(), getattr(torch, DTYPES[cell.precision]))
    train = sharded.train if job.sharded else _train
    row = _generate(cell, model, batches) if job.generates else train(cell, model, largest, batches)
    return row | {"warnings": warnings}


class _Passes(transformers.TrainerCallback):
    """After one update on the largest batch, ends a pass after every `updates`, and training with the last repeat."""

    windows: timing.Windows

    def __init__(self, cell: HfCell, updates: int) -> None:
        self._cell, self._updates = cell, updates

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.windows = timing.Windows(self._cell.timing, self._cell.system == "lsaccel")

    def on_step_end(self, args: object, state: Any, control: Any, **kwargs: object) -> None:
        if state.global_step > 1 and (state.global_step - 1) % self._updates == 0:
            self.windows.end_pass()
            control.should_training_stop = self.windows.done


def _train(cell: HfCell, model: Any, largest: list[Example], batches: list[list[Example]]) -> dict[str, Any]:
    job, passes, ranks = JOBS[cell.job], _Passes(cell, len(batches)), cell.world_size
    if cell.system == "compiled":  # compiling the whole model takes many minutes
        model.config.use_cache = False  # a cache would make each decoder layer compile anew
        for layer in layers_of(model):
            layer.compile()
    arguments = transformers.Seq2SeqTrainingArguments(
        "output",
        per_device_train_batch_size=cell.sentences,
        train_sampling_strategy="sequential",
        dataloader_num_workers=_LOADER_WORKERS if job.tuned and timing.on_gpu() else 0,
        dataloader_pin_memory=timing.on_gpu(),
        remove_unused_columns=False,
        bf16=cell.precision == "bf16",
        fp16=cell.precision == "fp16",
        use_cpu=not timing.on_gpu(),
        save_strategy="no",
        disable_tqdm=True,
        **{"optim": "adamw_torch_fused", **job.arguments},
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or a machine with several would run DataParallel
    # The ranks take the batches in turn, so each batch stands there once for every rank.
    examples = [example for batch in (largest, *batches * _MOST_PASSES) for example in batch * ranks]
    kind = hf_ext.Seq2SeqTrainer if cell.system == "lsaccel" else transformers.Seq2SeqTrainer
    loss = kind(model, arguments, Collator(cell), examples, callbacks=[passes]).train().training_loss
    if not 0 < loss < float("inf"):
        raise RuntimeError("the loss is not finite, so the times would not be those of real training")
    return passes.windows.summary(cell.world_size * sum(count_tokens(batch)[1] for batch in batches), len(batches))


def _generate(cell: HfCell, model: Any, batches: list[list[Example]]) -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # each step of stock's has a new shape
    settings, collate = JOBS[cell.job].arguments, Collator(cell)
    model = hf_ext.convert(model.eval()) if cell.system == "lsaccel" else model.eval()
    inputs = [transformers.BatchFeature(collate(batch)).to(model.device, model.dtype) for batch in batches]
    windows, words = timing.Windows(cell.timing, cell.system == "lsaccel"), settings["max_new_tokens"] * cell.sentences
    while not windows.done:
        for batch in inputs:
            model.generate(**{name: batch[name] for name in batch if name != "labels"}, **settings).cpu()
        windows.end_pass()
    return windows.summary(words * len(batches), len(batches))


def _limit(cell: HfCell, batches: list[list[Example]]) -> dict[str, Any]:
    shape = cell.shape
    parameters = build_model(shape, torch.device("meta")).num_parameters(only_trainable=True)
    gated = str(shape.settings.get("feed_forward_proj")).startswith("gated")
    vocabulary = shape.vocabulary + -shape.vocabulary % 64  # cuBLAS is several times slower on odd sizes
    matrices = products.matrices(shape.width, shape.hidden, shape.layers, shape.layers, vocabulary, gated)
    tokens = [count_tokens(batch) for batch in batches]
    return products.measure_limit(matrices, tokens, len(tokens), parameters, cell.precision, cell.timing)
