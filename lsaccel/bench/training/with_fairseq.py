"""Words per second of `fairseq-train`'s own loop and data loader: stock, stock with fused Adam, or lsaccel.

A worker serves one of them, because `--user-dir lsaccel` changes fairseq for the whole process.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fairseq_cli.train  # isort: skip (before fairseq, which would silence its log)
from fairseq import options, tasks, utils
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics
from fairseq.optim import adam
from fairseq.trainer import Trainer

from lsaccel.bench.harness import timing
from lsaccel.bench.training import recipe_code  # noqa: F401 (it registers the recipes' classes)
from lsaccel.bench.training.batches import batches_for, representative
from lsaccel.bench.training.corpus import SIDES
from lsaccel.bench.training.recipes import RECIPES, UNMODIFIED, recipe_flags
from lsaccel.bench.training.workload import SMOOTHING, Cell, Timing
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel_startup.fairseq_repairs import strip_weight_copies
from lsaccel_startup.fairseq_repairs.patching import replaced

_MOST_BATCHES_A_SECOND = 2000
_STOCK_REHEARSAL_TOKENS = 512


class TorchFusedAdam(torch.optim.AdamW):
    """Takes the place of Apex's FusedAdam, and like it unscales the gradients as it goes."""

    supports_flat_params = supports_step_with_scale = True
    grad_scale: torch.Tensor | None = None

    def __init__(self, params: Any, betas: Any, **settings: Any) -> None:
        super().__init__(params, betas=tuple(betas), fused=True, **settings)

    def step(self, closure: Any = None, scale: Any = 1.0) -> Any:  # type: ignore[override]
        if torch.is_tensor(scale):
            self.grad_scale = scale.float()
        else:
            self.grad_scale = None if scale == 1.0 else torch.full((), scale, device=timing.device())
        return super().step(closure)


def rehearse(cell: Cell) -> None:
    batches_for(cell)
    # lsaccel's choice of kernels may depend on the batch size. Stock only has libraries to load.
    tokens = cell.max_tokens if cell.fused else min(cell.max_tokens, _STOCK_REHEARSAL_TOKENS)
    brief = cell._replace(model=cell.model.shallow(), max_tokens=tokens, update_freq=1, timing=Timing(0, 1, 1))
    _rehearse_once(brief._replace(try_cudnn_attention=False))


@functools.cache
def _rehearse_once(cell: Cell) -> None:
    measure(cell)


def measure(cell: Cell) -> dict[str, Any]:
    """Stock is given the better of cuDNN attention off, and on with every shape seen before."""
    choices = [True] if cell.fused else [False, *[True] * (cell.try_cudnn_attention and timing.on_gpu())]
    rows = []
    for cudnn in choices:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        rows.append(_train(cell) | ({} if cell.fused else {"cudnn_attention": cudnn}))
        timing.release_memory()
    best = max(rows, key=lambda row: row["words_per_second"])
    return best | ({"with_cudnn_off_and_on": [row["words_per_second"] for row in rows]} if len(rows) > 1 else {})


def training_flags(cell: Cell) -> tuple[str, ...]:
    """The arguments of `fairseq-train`, less those that `build_trainer` sets: parsing takes over a second."""
    model = cell.model
    sizes = {"embed-dim": model.width, "ffn-embed-dim": model.hidden, "attention-heads": model.heads}
    flags: list[Any] = [
        *(cell.data, "--arch", model.arch),
        *(f"--{side}-{name}={size}" for side in ("encoder", "decoder") for name, size in sizes.items()),
        *(
            "--dropout",
            model.dropout,
            "--attention-dropout",
            model.inner_dropout,
            "--activation-dropout",
            model.inner_dropout,
        ),
        *(f"--{side}-normalize-before" for side in ("encoder", "decoder") if model.pre_norm),
        *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", SMOOTHING),
        *("--optimizer", "adam", "--adam-betas", "(0.9,0.98)"),
        *("--lr", 5e-4, "--lr-scheduler", "inverse_sqrt", "--warmup-updates", 4000),
        *("--distributed-world-size", cell.world_size, "--log-format", "simple", "--no-save", "--disable-validation"),
    ]
    flags += recipe_flags(cell.recipe, *SIDES)
    if cell.precision == "fp16" and "--amp" not in flags:
        flags += ["--fp16", "--fp16-init-scale", 4, *([] if timing.on_gpu() else ["--fp16-no-flatten-grads"])]
    elif cell.precision == "bf16":
        flags += ["--bf16"]
    flags += ["--user-dir", "lsaccel"] if cell.fused else ["--use-old-adam"]  # even if Apex is there
    return tuple(map(str, flags + ["--lsaccel-fp8"] * cell.fp8))


@functools.cache
def _configuration(flags: tuple[str, ...]) -> tuple[Any, Any]:
    if "--user-dir" in flags:  # fairseq looks for this flag in `sys.argv` before it makes its parser
        from lsaccel.fairseq_ext import activate

        activate()
    args = options.parse_args_and_arch(options.get_training_parser(), list(flags))
    args.tpu = False  # stock takes --bf16 to mean a TPU
    cfg = convert_namespace_to_omegaconf(args)
    add_defaults(cfg)
    if torch.distributed.is_initialized():
        cfg.distributed_training.distributed_rank = cfg.distributed_training.device_id = torch.distributed.get_rank()
    cfg.checkpoint.save_dir = str(Path.cwd())
    task = tasks.setup_task(cfg.task)
    task.load_dataset("train")
    return cfg, task


def build_trainer(cell: Cell) -> Any:
    """A new model and optimizer, so that a cell owes nothing to the one before it."""
    cfg, task = _configuration(training_flags(cell))
    cfg.model.encoder_layers, cfg.model.decoder_layers = cell.model.encoder_layers, cell.model.decoder_layers
    cfg.dataset.max_tokens, cfg.optimization.update_freq = cell.max_tokens, [cell.update_freq]
    cfg.optimization.max_update = 0
    metrics.reset()
    utils.set_torch_seed(cfg.common.seed)
    with timing.device():  # initialising on the CPU would take seconds
        model = task.build_model(cfg.model)
    if not cell.fused:
        strip_weight_copies(model)
    trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    with replaced(adam, "Adam", TorchFusedAdam) if cell.system == "fused-adam" else contextlib.nullcontext():
        trainer.lr_step(1)  # builds the optimizer
    return trainer


def _train(cell: Cell) -> dict[str, Any]:
    batches = batches_for(cell)
    windows = timing.Windows(cell.timing)
    trainer = build_trainer(cell)
    watch = _Watch(cell, trainer, windows)
    epoch = _epoch_of(batches.sentences, cell, trainer)
    # The trainer resets the peak at every update, which would leave only the last one's.
    with replaced(torch.cuda, "reset_peak_memory_stats", lambda: None), replaced(trainer, "train_step", watch):
        fairseq_cli.train.train(trainer.cfg, trainer, trainer.task, epoch)
    _stop_loader(epoch)
    if not windows.done:
        raise RuntimeError("the batches ran out before the last repeat")
    words = watch.words * cell.world_size if RECIPES[cell.recipe].own_task else batches.words
    row = windows.summary(words, cell.updates_per_pass) | windows.memory()
    row |= {} if RECIPES[cell.recipe].own_task else {"padding": batches.padding}
    row |= {"parameters": sum(p.numel() for p in trainer.get_model().parameters())}
    row |= {"optimizer": type(trainer.optimizer.optimizer).__name__}
    if cell.fused:
        if (cell.recipe == UNMODIFIED and trainer.whole_step() is None) or (
            timing.on_gpu() and not watch.capture_seconds
        ):
            raise RuntimeError("lsaccel did not run its fused step")
        row["capture_seconds"] = watch.capture_seconds
    return row


class _Watch:
    """Stands between the loop and `train_step`, tells the windows of each pass, and ends the run."""

    def __init__(self, cell: Cell, trainer: Any, windows: timing.Windows) -> None:
        self._cell, self._trainer, self._windows = cell, trainer, windows
        self._train_step = trainer.train_step
        self._updates, self._skipped, self.capture_seconds = 0, False, 0.0
        self._capture_began = self._seconds_of_capture()
        self.words = 0  # of one pass

    def __call__(self, samples: list[Any]) -> Any:
        if self._updates < self._cell.updates_per_pass:
            self.words += sum(map(_words_in, samples))
        log = self._train_step(samples, raise_oom=True)
        self._skipped |= log is None  # an overflow
        self._updates += 1
        if self._updates % self._cell.updates_per_pass == 0:
            self._windows.end_pass(disturbed=self._captured() or self._skipped)
            self._skipped = False
            if self._windows.done:
                self._trainer.cfg.optimization.max_update = 1
        return log

    def _captured(self) -> bool:
        before, self.capture_seconds = self.capture_seconds, self._seconds_of_capture() - self._capture_began
        return self.capture_seconds != before

    def _seconds_of_capture(self) -> float:
        capturer = capturer_for(self._trainer.device) if self._cell.fused else None
        return 0.0 if capturer is None else capturer.seconds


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


def _stop_loader(epoch: Any) -> None:
    """fairseq's buffering thread would keep an unfinished epoch's loader process alive."""
    loader = getattr(getattr(epoch, "dataloader", None), "_iterator", None)
    if loader is not None:
        loader._shutdown_workers()
