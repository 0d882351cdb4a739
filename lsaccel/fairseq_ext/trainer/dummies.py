"""Makes fairseq's own `train_step` count the real batches of an update that also has dummies.

It drops a rank's sample size and logs if the last batch is a dummy, but keeps the gradients of the batches before it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from lsaccel_startup.fairseq_repairs.patching import replaced


class DummyLog(dict[str, Any]):
    """The log of a dummy that ran beside real batches. It is left out of the sum over ranks."""


@contextlib.contextmanager
def real_batches_counted(task: Any, samples: list[Any]) -> Iterator[list[Any]]:
    """Yields the samples with the dummies first. Those still run, since a model's passes may wait for other ranks."""
    real = [sample for sample in samples if not _is_dummy(sample)]
    if len(real) in (0, len(samples)):
        yield samples
        return
    run_batch = task.train_step

    def train_step(*args: Any, **kwargs: Any) -> Any:
        loss, size, log = run_batch(*args, **kwargs)
        return (loss, 0 * size, DummyLog(log)) if kwargs.get("ignore_grad") else (loss, size, log)

    with replaced(task, "train_step", train_step):
        yield [*filter(_is_dummy, samples), *real]


def _is_dummy(sample: Any) -> bool:
    return sample is None or len(sample) == 0
