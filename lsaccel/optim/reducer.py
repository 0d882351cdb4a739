"""Averages a module's flat gradients over ranks, bucket by bucket, while the backward pass still runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.params.flat import FlatParameters, flatten_by_type
from lsaccel.errors import UserError


class _Bucket(NamedTuple):
    end: float  # in the first flat buffer. The buckets of any other wait for the end of the pass
    gradients: torch.Tensor
    flat: FlatParameters
    indices: list[int]  # into `flat.parameters`
    members: list[torch.Tensor]  # those parameters


class GradientReducer:
    """One round of reduction an update: `ready_up_to` or `watch_autograd` may start it early, and `finish` ends it.

    Every rank reduces the same buckets in the same order, whichever way its gradients came and even if its
    backward pass failed, so ranks cannot fall out of step. A missing gradient counts as zero; with
    `find_unused`, one that is missing on every rank stays None. `compress` sends fp32 gradients as fp16.
    """

    def __init__(
        self, module: torch.nn.Module, group: Any, bucket_bytes: int, compress: bool = False, find_unused: bool = False
    ) -> None:
        self._module, self._group, self._bucket_bytes = module, group, bucket_bytes
        self._compress, self._find_unused = compress, find_unused
        self._ranks = dist.get_world_size(group)
        self._can_average = dist.get_backend(group) == dist.Backend.NCCL
        self._layout: tuple[Any, list[bool]] | None = None
        self._buckets: list[_Bucket] = []
        self._in_flight: list[tuple[Any, torch.Tensor]] = []
        self._missing: set[int] = set()
        self._arrived: set[int] = set()
        self._hooks: list[Any] = []

    def ready_up_to(self, end: int) -> None:
        """Says that the first `end` elements of the flat gradients are final on the current stream."""
        while (bucket := self._next_bucket()) is not None and bucket.end <= end:
            self._launch(bucket)

    def watch_autograd(self) -> None:
        """Starts each bucket as soon as the coming backward pass, which must be the last, has filled it."""
        trainable = (parameter for parameter in self._module.parameters() if parameter.requires_grad)
        self._hooks += [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in trainable]

    def finish(self) -> None:
        """Reduces what is left. Afterwards the current stream sees the averages in every `.grad`."""
        while self._hooks:
            self._hooks.pop().remove()
        while (bucket := self._next_bucket()) is not None:
            self._launch(self._gathered(bucket))
        for bucket, (work, sent) in zip(self._buckets, self._in_flight, strict=True):
            work.wait()
            if sent is not bucket.gradients:
                bucket.gradients.copy_(sent)
            bucket.flat.attach(bucket.indices)
        if self._find_unused:
            self._drop_unused()
        self._in_flight, self._missing, self._arrived = [], set(), set()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if id(parameter) in self._arrived:
            raise UserError(
                "a parameter got a second gradient after its reduction had begun, as happens when checkpointed "
                "layers run twice; use --ddp-backend legacy_ddp"
            )
        self._arrived.add(id(parameter))
        while (bucket := self._next_bucket()) is not None and all(id(p) in self._arrived for p in bucket.members):
            self._launch(self._gathered(bucket))

    def _next_bucket(self) -> _Bucket | None:
        if not self._in_flight and len(self._arrived) <= 1:
            self._follow_layout()
        return self._buckets[len(self._in_flight)] if len(self._in_flight) < len(self._buckets) else None

    def _follow_layout(self) -> None:
        flats = flatten_by_type(self._module)
        layout = (flats, [parameter.requires_grad for flat in flats for parameter in flat.parameters])
        if layout != self._layout:
            self._layout, self._buckets = layout, [bucket for flat in flats for bucket in self._cut(flat)]
            if not hasattr(self._module, "parameter_groups"):  # then the buffer is in the order of the forward pass
                self._buckets.reverse()

    def _cut(self, flat: FlatParameters) -> Iterator[_Bucket]:
        runs: list[list[int]] = [[]]
        size = 0
        for index, parameter in enumerate(flat.parameters):
            if size >= self._bucket_bytes or not parameter.requires_grad:
                runs.append([])
                size = 0
            if parameter.requires_grad:
                runs[-1].append(index)
                size += parameter.nbytes
        for run in filter(None, runs):
            members = [flat.parameters[index] for index in run]
            start, end = flat.offset(members[0]), flat.offset(members[-1]) + members[-1].numel()
            yield _Bucket(end if flat.comes_first else math.inf, flat.gradients[start:end], flat, run, members)

    def _gathered(self, bucket: _Bucket) -> _Bucket:
        self._missing.update(map(id, bucket.flat.gather_gradients(bucket.indices)))
        return bucket

    def _launch(self, bucket: _Bucket) -> None:
        # Dividing first keeps the sum within fp16's range. NCCL's average does so without a pass of its own.
        sent = bucket.gradients if self._can_average else bucket.gradients.div_(self._ranks)
        if self._compress and sent.dtype == torch.float32:
            sent = sent.half()
        operation = dist.ReduceOp.AVG if self._can_average else dist.ReduceOp.SUM
        self._in_flight.append((dist.all_reduce(sent, operation, self._group, async_op=True), sent))

    def _drop_unused(self) -> None:
        parameters = [parameter for bucket in self._buckets for parameter in bucket.members]
        if not parameters:
            return
        used = np.array([id(parameter) not in self._missing for parameter in parameters], np.int32)
        users = to_device(used, parameters[0].device)
        dist.all_reduce(users, group=self._group)
        if self._missing:  # otherwise every parameter has a user, and the host need not wait
            for parameter, count in zip(parameters, users.tolist(), strict=True):
                if not count:
                    parameter.grad = None
