"""Repeats ops on the same tensors without checking and allocating again: at small batches the host is the limit."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lsaccel.engine.backend import TorchBackend, is_capturing
from lsaccel.ops.contract import Call


class _Recorder(TorchBackend):
    def __init__(self, backend: TorchBackend) -> None:
        super().__init__(backend.torch_device, backend.device)
        self._backend = backend
        self.launches: list[tuple[Call, Sequence[Any], Sequence[torch.Tensor]]] = []
        self.copied = False  # launches on a dense copy of an input would go stale

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        self.launches.append((call, args, outputs))
        self._backend.execute(call, args, outputs)

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        dense = super()._dense(tensor)
        self.copied |= dense is not tensor
        return dense


class Repeated:
    """`ops(backend, *inputs)`, which must do nothing but run ops. The next call may overwrite the result."""

    def __init__(self, backend: TorchBackend, ops: Callable[..., Any]) -> None:
        self._backend, self._ops = backend, ops
        self._inputs: tuple[Any, ...] = ()
        self._recorder: _Recorder | None = None
        self._result: Any = None

    def __call__(self, *inputs: Any) -> Any:
        if is_capturing(self._backend.torch_device):  # a graph must own the memory that it writes
            return self._ops(self._backend, *inputs)
        if self._recorder is not None and all(map(operator.is_, inputs, self._inputs)):
            for launch in self._recorder.launches:
                self._backend.execute(*launch)
        else:
            recorder = _Recorder(self._backend)
            self._result = self._ops(recorder, *inputs)
            self._inputs, self._recorder = inputs, None if recorder.copied else recorder
        return self._result
