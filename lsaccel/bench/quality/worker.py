"""One run in `fairseq-train`'s own loop. Runs share the card while they train, and are timed one at a time."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

import fairseq_cli.train  # isort: skip (before fairseq, which would silence its log)
from fairseq import options, tasks, utils
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics
from fairseq.trainer import Trainer

from lsaccel.bench.quality.recipes import USUAL, Run
from lsaccel.engine.params.flat import flatten
from lsaccel_startup.fairseq_repairs import strip_weight_copies
from lsaccel_startup.fairseq_repairs.patching import replaced

_POINTS = 6  # of a curve
_AVERAGE_EVERY, _AVERAGE_WEIGHT = 10, 0.05  # a running average over about 200 updates
_TIMED_UPDATES, _STOCKS_TIMED_UPDATES = 120, 20  # the first is about an epoch of Multi30K


class Training:
    """The usual recipe ends at a high learning rate, and so is scored on a running average of its weights."""

    def __init__(self, run: Run) -> None:
        if run.fused:  # fairseq looks for --user-dir in `sys.argv` before it makes its parser
            from lsaccel.fairseq_ext import activate

            activate()
        torch.backends.cuda.enable_cudnn_sdp(False)  # with it, stock pays much for each new shape of batch
        flags = run.flags(torch.cuda.is_available())
        add_defaults(
            cfg := convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), flags))
        )
        utils.set_torch_seed(run.seed)
        task = tasks.setup_task(cfg.task)
        for split in ("train", "valid", "test"):
            task.load_dataset(split)
        model = strip_weight_copies(task.build_model(cfg.model))
        self._run, self._trainer = run, Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
        self._batches = self._trainer.get_train_iterator(1, load_dataset=False)
        self._average: torch.Tensor | None = None
        self.curve: list[dict[str, float]] = []  # test BLEU along the run; the last point has validation scores too

    def train(self) -> None:
        self._update_until(self._run.recipe.updates, self._follow)

    def milliseconds_an_update(self) -> float:
        count, marks = _TIMED_UPDATES if self._run.fused else _STOCKS_TIMED_UPDATES, []
        first = self._trainer.get_num_updates() + count // 4

        def mark(number: int) -> None:
            if number in (first, first + count):
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                marks.append(time.perf_counter())

        self._update_until(first + count, mark)
        return 1000 * (marks[-1] - marks[0]) / count

    def _update_until(self, last: int, after_update: Callable[[int], None]) -> None:
        trainer, train_step = self._trainer, self._trainer.train_step

        def watched_step(samples: list[Any]) -> Any:
            log = train_step(samples, raise_oom=True)
            if log is not None:
                after_update(trainer.get_num_updates())
            return log

        trainer.cfg.optimization.max_update = last
        with replaced(trainer, "train_step", watched_step):
            while trainer.get_num_updates() < last:
                fairseq_cli.train.train(trainer.cfg, trainer, trainer.task, self._batches)

    def _follow(self, number: int) -> None:
        last, weights = self._run.recipe.updates, None
        if self._run.recipe.name == USUAL and (number % _AVERAGE_EVERY == 0 or self._average is None):
            weights = flatten(self._trainer.get_model()).values.float()
            self._average = weights.clone() if self._average is None else self._average.lerp_(weights, _AVERAGE_WEIGHT)
        if number * _POINTS // last == (number - 1) * _POINTS // last:
            return
        weights = flatten(self._trainer.get_model()).values
        kept = weights.clone()
        weights.copy_(kept if self._average is None else self._average)
        point = {"updates": number, "bleu": self._scores("test")["bleu"]}
        if number == last:
            valid = self._scores("valid")
            point |= {"valid_bleu": valid["bleu"], "valid_nll_loss": valid["nll_loss"]}
        weights.copy_(kept)
        self.curve.append({name: float(value) for name, value in point.items()})

    def _scores(self, split: str) -> dict[str, float]:
        with metrics.aggregate(new_root=True) as totals:
            for sample in self._trainer.get_valid_iterator(split).next_epoch_itr(
                shuffle=False, set_dataset_epoch=False
            ):
                self._trainer.valid_step(sample)
        return totals.get_smoothed_values()


@functools.cache
def trained(run: Run) -> Training:
    training = Training(run)
    if run.fused:
        training.train()
    return training


def rehearse(run: Run) -> None:
    trained(run)


def measure(run: Run) -> dict[str, Any]:
    training = trained(run)
    described = {"corpus": run.corpus, "recipe": run.recipe.name, "rate": run.recipe.rate, "seed": run.seed}
    return described | {"fused": run.fused, "curve": training.curve, "update_ms": training.milliseconds_an_update()}
