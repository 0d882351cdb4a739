"""Finds the stretches of a trainer's run in which only the fused optimizer can change the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import transformers
from accelerate.optimizer import AcceleratedOptimizer

from lsaccel.engine.changes import is_written_in
from lsaccel.engine.custody import Custody
from lsaccel.engine.torch_private import step_hooks
from lsaccel.hf_ext.methods import is_replaced
from lsaccel.hf_ext.optimizer import TrainerAdamW

_PACKAGES = ("transformers", "accelerate", "torch", "lsaccel")


class TrainerCustody(Custody):
    """Lasts for an epoch at most. The trainer also ends it to evaluate and to save."""

    called_modules = False  # in the latest training pass, so hooks or a loss of the user's may have run
    _in_epoch = False

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        self._in_epoch = True
        try:
            yield
        finally:
            self._in_epoch = False
            self.end()

    def for_step(self, trainer: transformers.Trainer) -> object | None:
        """What `engine.fp8.enabled` takes."""
        possible = self._in_epoch and not self.called_modules
        return self.token([possible, *trainer.callback_handler.callbacks], lambda: possible and _is_stock_run(trainer))


def _is_stock_run(trainer: transformers.Trainer) -> bool:
    model, handler = trainer.model, trainer.callback_handler
    parts = [
        trainer,
        trainer.accelerator,
        trainer.accelerator.scaler,
        trainer.lr_scheduler,
        handler,
        *handler.callbacks,
    ]
    # The whole step does not call `forward`.
    harmless = ["forward", *(name for name in vars(model) if is_replaced(model, name))]
    return (
        trainer._created_lr_scheduler  # or it may hold a function of the user's
        and _is_stock_optimizer(trainer.optimizer)
        and all(_is_stock(part) for part in parts if part is not None)
        and _is_stock(model, harmless)
    )


def _is_stock_optimizer(wrapper: AcceleratedOptimizer) -> bool:
    if type(wrapper) is not AcceleratedOptimizer or type(optimizer := wrapper.optimizer) is not TrainerAdamW:
        return False
    methods = wrapper.step, wrapper.train, optimizer.step, getattr(optimizer, "train", wrapper.train)
    return all(map(_is_stock_method, methods)) and not any(step_hooks(optimizer))


def _is_stock(instance: object, harmless: Collection[str] = ()) -> bool:
    """Whether its class is stock's, and no method is patched on the instance or on any of its classes."""
    kind = type(instance)
    return kind.__module__.partition(".")[0] in _PACKAGES and all(
        _is_stock_method(member) and _is_stock_method(vars(instance).get(name, member))
        for owner in kind.__mro__
        for name, member in vars(owner).items()
        if callable(member) and not (isinstance(member, type) or name.startswith("__") or name in harmless)
    )


def _is_stock_method(method: object) -> bool:
    return is_written_in(method, "transformers") or is_written_in(method, "accelerate")
