"""`fairseq-train`'s own loop and data loader, stock or with lsaccel. Each `measure` is a worker's task."""

from __future__ import annotations

import contextlib
import json
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fairseq_cli.train  # isort: skip (before fairseq, which would silence its log)
from fairseq import options, tasks, utils
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import progress_bar
from fairseq.optim import adam
from fairseq.trainer import Trainer

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.training import recipe_code  # noqa: F401 (it registers the recipes' classes)
from lsaccel.bench.training.batches import batches_for, representative
from lsaccel.bench.training.corpus import SIDES
from lsaccel.bench.training.recipes import RECIPES, UNMODIFIED, recipe_flags
from lsaccel.bench.training.workload import COLD, FIRST_UPDATES, SMOOTHING, Cell
from lsaccel.fairseq_ext import activate
from lsaccel_startup.fairseq_repairs import strip_weight_copies
from lsaccel_startup.fairseq_repairs.patching import replaced

_MOST_BATCHES_A_SECOND = 2000
# The updates before the log counts, and those of a logged interval. Stock is slow, and has no graphs to capture.
_LOGGED, _STOCKS_LOGGED, _CPUS_LOGGED = (240, 30), (8, 8), (1, 1)


class TorchFusedAdam(torch.optim.AdamW):
    """Takes the place of Apex's FusedAdam, and like it unscales the gradients as it goes."""

    supports_flat_params = supports_step_with_scale = True

    def __init__(self, params: Any, betas: Any, **settings: Any) -> None:
        super().__init__(params, betas=tuple(betas), fused=True, **settings)

    def step(self, closure: Any = None, scale: Any = 1.0) -> Any:  # type: ignore[override]
        self.grad_scale = torch.as_tensor(scale, dtype=torch.float32, device=timing.device())
        return super().step(closure)


def measure(cell: Cell) -> dict[str, Any]:
    """Goes round a few batches. Stock is given the better of cuDNN attention off, and on with every shape seen."""
    task, cfg = set_up(training_flags(cell))
    batches = batches_for(cell)
    timing.start_device()
    turn.claim(cell.gib)
    with replaced(adam, "Adam", TorchFusedAdam) if cell.system == "fused-adam" else contextlib.nullcontext():
        trainer = build_trainer(task, cfg)
    rows = []
    for cudnn in [False, True] if cell.try_cudnn_attention and timing.on_gpu() and not cell.fused else [False]:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        rows.append(_go_round(cell, trainer, batches.sentences) | {"cudnn_attention": cudnn})
    if cell.fused and cell.recipe == UNMODIFIED and trainer.whole_step() is None:
        raise RuntimeError("lsaccel did not run its fused step")
    parameters = sum(parameter.numel() for parameter in trainer.get_model().parameters())
    described = {"parameters": parameters, "optimizer": type(trainer.optimizer.optimizer).__name__}
    return max(rows, key=lambda row: row["words_per_second"]) | described


def measure_logged(cell: Cell) -> dict[str, Any]:
    """The `wps` in the log, on the epoch's shuffled batches."""
    warm_up, interval = _CPUS_LOGGED if not timing.on_gpu() else _LOGGED if cell.fused else _STOCKS_LOGGED
    task, cfg = set_up([*training_flags(cell), "--log-interval", str(interval)])
    timing.start_device()
    turn.claim(cell.gib)
    trainer, rates = build_trainer(task, cfg), dict[int, float]()

    def note(record: logging.LogRecord) -> bool:
        if record.name == "train_inner":
            logged = json.loads(record.getMessage())
            rates[int(logged["num_updates"])] = float(logged["wps"])
        return True

    def after_update(samples: Sequence[Any], skipped: bool) -> bool:
        if trainer.get_num_updates() == warm_up and not skipped:
            turn.take()
        return trainer.get_num_updates() >= warm_up + cell.timing.repeats * interval + interval

    progress_bar.logger.addFilter(note)
    progress_bar.logger.setLevel(logging.INFO)
    run_loop(trainer, trainer.get_train_iterator(1, load_dataset=False), after_update)
    # The interval that begins with the turn also holds the wait for it.
    return timing.speeds([rate for update, rate in rates.items() if update > warm_up + interval])


def measure_start(cell: Cell) -> dict[str, Any]:
    """The wall time from building the model to the end of the first updates, with caches that are its own."""
    os.environ.update(LSACCEL_CACHE_DIR=str(Path("cache").resolve()), CUDA_CACHE_PATH=str(Path("cuda").resolve()))
    updates = FIRST_UPDATES if timing.on_gpu() else 2

    def first_updates(task: Any, cfg: Any) -> None:
        trainer = build_trainer(task, cfg)
        epoch = trainer.get_train_iterator(1, load_dataset=False)
        run_loop(trainer, epoch, lambda *_: trainer.get_num_updates() >= updates)
        timing.synchronize()

    turn.claim(cell.gib)
    if cell.fused and cell.system != COLD:
        earlier = multiprocessing.Process(target=lambda: first_updates(*set_up(training_flags(cell))))
        earlier.start()
        earlier.join()
        if earlier.exitcode:
            raise RuntimeError("the run that was to fill the kernel cache failed")
    task, cfg = set_up(training_flags(cell))  # after the fork, which CUDA would not survive
    timing.start_device()
    turn.take()
    began = time.monotonic()
    first_updates(task, cfg)
    return {"seconds": time.monotonic() - began, "updates": updates}


def training_flags(cell: Cell) -> list[str]:
    """The arguments of `fairseq-train`."""
    model = cell.model
    flags: list[Any] = [
        *(cell.data, "--arch", model.arch, *model.fairseq_flags(), "--dropout", model.dropout),
        *("--attention-dropout", model.inner_dropout, "--activation-dropout", model.inner_dropout),
        *("--max-tokens", cell.max_tokens, "--update-freq", cell.update_freq),
        *(f"--{side}-normalize-before" for side in ("encoder", "decoder") if model.pre_norm),
        *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", SMOOTHING),
        *("--optimizer", "adam", "--adam-betas", "(0.9,0.98)"),
        *("--lr", 5e-4, "--lr-scheduler", "inverse_sqrt", "--warmup-updates", 4000),
        *("--distributed-world-size", cell.world_size, "--log-format", "json", "--no-save", "--disable-validation"),
    ]
    flags += recipe_flags(cell.recipe, *SIDES)
    if cell.precision == "fp16" and "--amp" not in flags:
        flags += ["--fp16", "--fp16-init-scale", 4, *([] if timing.on_gpu() else ["--fp16-no-flatten-grads"])]
    elif cell.precision == "bf16":
        flags += ["--bf16"]
    flags += ["--user-dir", "lsaccel"] if cell.fused else ["--use-old-adam"]  # even if Apex is there
    return list(map(str, flags + ["--lsaccel-fp8"] * cell.fp8))


def set_up(flags: Sequence[str]) -> tuple[Any, Any]:
    """The task, with its training set, and the configuration."""
    if "--user-dir" in flags:  # fairseq looks for this flag in `sys.argv` before it makes its parser
        activate()
    torch.backends.cuda.enable_cudnn_sdp(False)  # with it, stock pays much for each new shape of batch
    args = options.parse_args_and_arch(options.get_training_parser(), list(flags))
    args.tpu = False  # stock takes --bf16 to mean a TPU
    add_defaults(cfg := convert_namespace_to_omegaconf(args))
    if torch.distributed.is_initialized():
        cfg.distributed_training.distributed_rank = torch.distributed.get_rank()
        cfg.distributed_training.device_id = int(os.environ["LOCAL_RANK"])
    cfg.checkpoint.save_dir = str(Path.cwd())
    task = tasks.setup_task(cfg.task)
    task.load_dataset("train")
    return task, cfg


def build_model(task: Any, cfg: Any) -> Any:
    utils.set_torch_seed(cfg.common.seed)
    with timing.device():  # initialising on the CPU would take seconds
        model = task.build_model(cfg.model)
    return model if cfg.common.user_dir else strip_weight_copies(model)


def build_trainer(task: Any, cfg: Any) -> Any:
    trainer = Trainer(cfg, task, build_model(task, cfg), task.build_criterion(cfg.criterion))
    trainer.lr_step(1)  # builds the optimizer
    return trainer


def run_loop(trainer: Any, epoch: Any, after_update: Callable[[Sequence[Any], bool], bool]) -> None:
    """Trains until `after_update` returns true. It gets an update's batches, and whether an overflow skipped it."""
    train_step, settings = trainer.train_step, trainer.cfg.optimization

    def watched_step(samples: list[Any]) -> Any:
        log = train_step(samples, raise_oom=True)
        if after_update(samples, log is None):
            settings.max_update = 1
        return log

    settings.max_update = 0
    # The trainer resets the peak at every update, which would leave only the last one's.
    with replaced(torch.cuda, "reset_peak_memory_stats", lambda: None), replaced(trainer, "train_step", watched_step):
        while not settings.max_update:
            fairseq_cli.train.train(trainer.cfg, trainer, trainer.task, epoch)


def _go_round(cell: Cell, trainer: Any, sentences: list[np.ndarray]) -> dict[str, Any]:
    windows, words, skips = timing.Windows(cell.timing, cell.fused), list[int](), list[bool]()

    def after_update(samples: Sequence[Any], skipped: bool) -> bool:
        words.append(sum(map(_words_in, samples)))
        skips.append(skipped)
        if len(words) % cell.updates_per_pass == 0:
            windows.end_pass(any(skips[-cell.updates_per_pass :]))
        return windows.done

    run_loop(trainer, _epoch_of(sentences, cell, trainer), after_update)
    a_pass = sum(words[: cell.updates_per_pass]) * cell.world_size
    a_pass = a_pass if RECIPES[cell.recipe].own_task else batches_for(cell).words
    return windows.summary(a_pass, cell.updates_per_pass) | {"capture_seconds": windows.capture_seconds}


def _words_in(sample: dict[str, Any]) -> int:
    """A multilingual sample holds a batch for each language pair."""
    return sample["ntokens"] if "ntokens" in sample else sum(batch["ntokens"] for batch in sample.values())


def _epoch_of(sentences: list[np.ndarray], cell: Cell, trainer: Any) -> Any:
    """The trainer's own iterator, over an epoch that repeats these batches in order.

    A task with a data set of its own gets as many of its own batches, spread over its epoch.
    """
    a_repeat = 1 + int(cell.timing.seconds * _MOST_BATCHES_A_SECOND * cell.world_size / len(sentences) + 1)
    passes = (cell.timing.repeats + timing.MOST_WARM_UP_PASSES) * a_repeat
    dataset = trainer.task.dataset("train")
    with contextlib.ExitStack() as replacements:
        if RECIPES[cell.recipe].own_task:
            whole = trainer.get_train_iterator(1, load_dataset=False, disable_iterator_cache=True).frozen_batches
            chosen = representative(np.array(list(map(len, whole))), len(sentences))
            sentences = [whole[index] for index in np.random.default_rng(1).permutation(chosen)]
        else:
            replacements.enter_context(replaced(dataset, "ordered_indices", lambda: np.concatenate(sentences)))
        replacements.enter_context(replaced(dataset, "batch_by_size", lambda *args, **kwargs: sentences * passes))
        epoch = trainer.get_train_iterator(1, load_dataset=False, disable_iterator_cache=True)
        epoch.batch_sampler = epoch.frozen_batches  # some tasks would otherwise draw new ones as the epoch begins
    epoch.disable_shuffling = True
    return epoch
