"""One run in `fairseq-train`'s own loop. Runs share the card while they train, and are timed one at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq import utils
from fairseq.logging import metrics
from fairseq.trainer import Trainer

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.quality.recipes import USUAL, Run
from lsaccel.bench.training.with_fairseq import run_loop, set_up
from lsaccel.engine.params.flat import flatten
from lsaccel_startup.fairseq_repairs import strip_weight_copies

_POINTS = 6  # of a curve
_AVERAGE_EVERY, _AVERAGE_WEIGHT = 10, 0.05  # a running average over about 200 updates
_TIMED_UPDATES, _STOCKS_TIMED_UPDATES = 120, 20  # the first is about an epoch of Multi30K


class Training:
    """The usual recipe ends at a high learning rate, and so is scored on a running average of its weights."""

    def __init__(self, run: Run) -> None:
        task, cfg = set_up(run.flags(timing.on_gpu()))
        for split in ("valid", "test"):
            task.load_dataset(split)
        utils.set_torch_seed(run.seed)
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
                timing.synchronize()
                marks.append(time.perf_counter())

        self._update_until(first + count, mark)
        return 1000 * (marks[-1] - marks[0]) / count

    def _update_until(self, last: int, after_update: Callable[[int], None]) -> None:
        def watch(samples: Sequence[Any], skipped: bool) -> bool:
            if not skipped:
                after_update(self._trainer.get_num_updates())
            return self._trainer.get_num_updates() >= last

        run_loop(self._trainer, self._batches, watch)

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


def measure(run: Run) -> dict[str, Any]:
    turn.claim(4)
    training = Training(run)
    if run.fused:
        training.train()
    turn.take()
    return {"rate": run.recipe.rate, "curve": training.curve, "update_ms": training.milliseconds_an_update()}
