"""Which files a save writes, and which old ones it then removes. The names and the rules are fairseq's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from fairseq.data.data_utils import numpy_seed
from fairseq.dataclass.configs import CheckpointConfig


class Position(NamedTuple):
    """Where a run stands."""

    epoch: int
    updates: int
    end_of_epoch: bool
    score: float | None  # of the validation just before the save
    best: float | None  # of all validations, that one included


class Series(NamedTuple):
    """Files that differ by a number in their names, of which only the first few are kept."""

    pattern: str
    keep: int
    highest_first: bool = True
    exempt: Callable[[float], bool] = lambda number: False

    def files(self, folder: str) -> list[tuple[float, str]]:
        matches = filter(None, (re.fullmatch(self.pattern, name) for name in os.listdir(folder)))
        numbered = [(float(match[1]), os.path.join(folder, match[0])) for match in matches]
        return sorted((file for file in numbered if not self.exempt(file[0])), reverse=self.highest_first)


class Plan(NamedTuple):
    folder: str
    paths: list[str]  # in the order in which they appear; a run resumes from the last
    series: list[Series]

    def outdated(self) -> Iterator[str]:
        for series in self.series:
            yield from (path for _, path in series.files(self.folder)[series.keep :])


def plan_save(cfg: CheckpointConfig, suffix: str, position: Position) -> Plan:
    epoch, updates, end_of_epoch, score, best = position
    maximize, metric = cfg.maximize_best_checkpoint_metric, cfg.best_checkpoint_metric
    ending, period = re.escape(f"{suffix}.pt"), cfg.keep_interval_updates_pattern
    by_epoch = Series(rf"checkpoint(\d+){ending}", cfg.keep_last_epochs)
    by_update = Series(
        rf"checkpoint_\d+_(\d+){ending}",
        0 if end_of_epoch else cfg.keep_interval_updates,
        exempt=lambda number: period != -1 and number % period == 0,
    )
    by_score = Series(rf"checkpoint\.best_{re.escape(metric)}_(\d+\.?\d*){ending}", cfg.keep_best_checkpoints, maximize)

    names = []
    if end_of_epoch and not cfg.no_epoch_checkpoints and epoch % cfg.save_interval == 0:
        names.append(f"checkpoint{epoch}")
    if not end_of_epoch and cfg.save_interval_updates > 0 and updates % cfg.save_interval_updates == 0:
        names.append(f"checkpoint_{epoch}_{updates}")
    if score is not None and best is not None:
        sign = 1 if maximize else -1
        if sign * score >= sign * best:
            names.append("checkpoint_best")
        if by_score.keep > 0:
            kept = by_score.files(cfg.save_dir)
            if sign * score >= sign * (kept[-1][0] if kept else best):
                with numpy_seed(epoch, updates, score):  # a last digit tells equal scores apart
                    names.append(f"checkpoint.best_{metric}_{score:.3f}{np.random.randint(by_score.keep)}")
    if not cfg.no_last_checkpoints:
        names.append("checkpoint_last")
    paths = [os.path.join(cfg.save_dir, f"{name}{suffix}.pt") for name in names]
    return Plan(cfg.save_dir, paths, [series for series in (by_update, by_epoch, by_score) if series.keep > 0])
