"""Before a run's first update, fused code and stock's run a few sentences, and their results are compared.

Rounding to 16 bits changes a gradient by several percent, which would hide a wrong formula. So every layer is
compared in fp32, a few layers at a time to spare memory. The kernels of the run's own type are then judged against
the error that stock's code has in that type.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel

from lsaccel.engine.backend import compile_ahead
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.replica import Replica, holds_plain_values, layers_in
from lsaccel.engine.graphs import capture
from lsaccel.engine.params.delivery import loss_is_private
from lsaccel.engine.params.weights import autocast_dtype
from lsaccel.engine.run import fp8
from lsaccel.engine.torch_private import without_tf32
from lsaccel.ops import lookahead

logger = logging.getLogger("lsaccel")

_SWITCH = "LSACCEL_NO_REHEARSAL"
_LOSS = "the loss"
_TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_LAYERS_AT_ONCE = 2  # besides each list's first, which may hold what the others share
_PROBES = 16  # a gradient is kept only as its products with this many random vectors

# In fp32, a ReLU whose input rounds to either side of zero changes gradients by about 1%. That is rare in few tokens,
# and a real fault shows again in other sentences.
_SHORT, _ATTEMPTS = ((13, 5), (9, 4)), 8
# A difference between these two is rounding only if stock's results move about as much when its weights are nudged.
_SURELY_ROUNDING, _SURELY_WRONG, _NUDGE, _TIMES_NUDGED = 1e-4, 2e-3, 1 + 2**-22, 10.0
# On a GPU these cross the kernels' tiles. The limit is a multiple of stock's own error, plus room for such a ReLU.
_LONGER, _KERNEL_ATTEMPTS, _TIMES_STOCKS, _SLACK = ((70, 33, 5), (37, 20, 3)), 5, 4.0, 0.03
# Some pretrained models, such as BART, magnify rounding so much that two correct results differ tenfold in their error.
_CHAOTIC, _TIMES_CHAOTIC = 0.25, 20.0
# cuDNN's attention takes half a second to plan each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Results = dict[str, torch.Tensor]


class Sentences(NamedTuple):
    """Made-up sentences of these lengths. They are the same on every rank and in every run."""

    source_lengths: Sequence[int]
    target_lengths: Sequence[int]
    seed: int

    def ids(self, lengths: Sequence[int], vocabulary: int, padding: int, positions: float = math.inf) -> torch.Tensor:
        """`[batch, length]`, padded on the right, and cut to the model's `positions`."""
        real = self.real(lengths, positions).numpy()
        words = self._generator(lengths).integers(0, vocabulary - 1, real.shape)
        return torch.from_numpy(np.where(real, words + (words >= padding), padding))

    def real(self, lengths: Sequence[int], positions: float = math.inf) -> torch.Tensor:
        return torch.arange(int(min(max(lengths), positions))) < torch.tensor(lengths)[:, None]

    def features(self, *shape: int, like: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._generator(shape).standard_normal(shape, np.float32)).to(like.device, like.dtype)

    def score(self, features: torch.Tensor) -> torch.Tensor:
        """Stands for a loss where that is the user's own. It depends on every element, and is far from zero."""
        wanted = self.features(*features.shape, 1, like=features)[..., 0]
        return (features.float() - wanted.float()).square().sum() / features.shape[-1] ** 0.5

    def _generator(self, shape: Sequence[int]) -> np.random.Generator:
        return np.random.default_rng([self.seed, *shape])


class Subject(NamedTuple):
    """`stock` and `fused` each take a `Replica`'s model, and return its summed loss. Neither runs the user's code."""

    model: Module
    layer_lists: Sequence[Module]
    stock: Callable[[Any, Sentences], torch.Tensor]
    fused: Callable[[Any, Sentences], torch.Tensor]
    left_out: Collection[Module] = ()


class _NoReferenceError(Exception):
    """Stock's code gives nothing to compare with."""


def is_wanted() -> bool:
    return not os.environ.get(_SWITCH)


def rehearse(subject: Subject, device: torch.device, toolkit: str) -> Obstacle | None:
    """Logs one line if the two agree, and otherwise returns where they differ. It follows the caller's autocast."""
    started = time.perf_counter()
    rehearsal = _Rehearsal(subject, device)
    try:
        with _without_trace(device):
            compile_ahead(device, rehearsal.run_fused_code)
            findings = f"{rehearsal.compare_logic()}, and {rehearsal.compare_kernels()}"
    except _NoReferenceError as error:
        logger.warning("rehearsal: the fused code is unchecked, since %s own %s", toolkit, error)
    except Obstacle as obstacle:
        return Obstacle(f"fused code failed its rehearsal on {_device_name(device)}: {obstacle}")
    else:
        seconds = time.perf_counter() - started
        logger.info("rehearsal: loss and gradients differ from %s own by %s (%.1f s)", toolkit, findings, seconds)
    return None


def agreed(obstacle: Obstacle | str | None, group: Any) -> Obstacle | None:
    """The first obstacle that any rank of `group` has met. All of them must call this."""
    reasons: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(reasons, obstacle and str(obstacle), group)
    return next((Obstacle(f"on rank {rank}, {reason}") for rank, reason in enumerate(reasons) if reason), None)


class _Rehearsal:
    def __init__(self, subject: Subject, device: torch.device) -> None:
        self._subject, self._device, self._autocast = subject, device, autocast_dtype(device)
        types = [self._autocast, *(parameter.dtype for parameter in subject.model.parameters())]
        self._dtype = next((dtype for dtype in types if dtype in _TYPE_NAMES), None)  # None for a run in fp32
        self._probes: dict[int, torch.Tensor] = {}
        layers = {each: layers_in(each) for each in subject.layer_lists}
        self._rounds = [
            {each: own[:1] + own[start : start + _LAYERS_AT_ONCE] for each, own in layers.items()}
            for start in range(1, max(2, *map(len, layers.values())), _LAYERS_AT_ONCE)
        ]
        in_layers = {id(parameter) for each in layers for parameter in each.parameters()}
        self._outside_layers = {name for name, each in subject.model.named_parameters() if id(each) not in in_layers}

    def run_fused_code(self) -> None:
        """Once as each of the two comparisons does."""
        for sentences, in_fp32 in ((Sentences(*_SHORT, 0), True), (Sentences(*_LONGER, 0), False)):
            self._run(self._subject.fused, sentences, self._rounds[0], in_fp32, ())

    def compare_logic(self) -> str:
        token = lookahead.next_dtype.set(None if self._dtype is None else str(self._dtype).removeprefix("torch."))
        try:
            return f"{max(self._compare_round(index) for index in range(len(self._rounds))):.0e} in fp32"
        finally:
            lookahead.next_dtype.reset(token)

    def _compare_round(self, index: int) -> float:
        # The tables' gradients are large, and once is enough for them.
        fixed, closest = self._outside_layers if index else (), (math.inf, "")
        for attempt in range(_ATTEMPTS):
            settings = Sentences(*_SHORT, attempt), self._rounds[index], True, fixed
            fused, expected = self._run(self._subject.fused, *settings), self._reference(*settings)
            worst = max((error, name) for name, error in _errors(fused, expected).items())
            if worst[0] <= _SURELY_ROUNDING:
                return worst[0]
            if worst[0] <= _SURELY_WRONG:
                nudged = self._run(self._nudged_stock, *settings)
                if worst[0] <= _TIMES_NUDGED * max(_errors(nudged, expected).values()):
                    return worst[0]
            closest = min(closest, worst) if attempt else worst
        raise Obstacle(f"in fp32, {_in_words(*closest)}")

    def _nudged_stock(self, model: Module, sentences: Sentences) -> torch.Tensor:
        for parameter in filter(holds_plain_values, model.parameters()):
            parameter.data = parameter.data * _NUDGE
        return self._subject.stock(model, sentences)

    def compare_kernels(self) -> str:
        dtype = self._dtype
        where = "on other sentences" if dtype is None else f"in {_TYPE_NAMES[dtype]}"
        for attempt in range(_KERNEL_ATTEMPTS):
            sources, targets = _LONGER if self._device.type == "cuda" else _SHORT
            sentences = Sentences(sources, targets, _ATTEMPTS + attempt)
            layers = self._rounds[0]
            scale = 4.0**-attempt  # as a loss scale would, after an overflow
            fused = self._run(self._subject.fused, sentences, layers, False, (), scale)
            expected = self._reference(sentences, layers, True, ())
            errors, stocks = _errors(fused, expected), dict.fromkeys(expected, 0.0)
            if dtype is not None:
                stocks = _errors(self._run(self._subject.stock, sentences, layers, False, (), scale), expected)
            usual = statistics.median(stocks.values())
            times = _TIMES_STOCKS if max(stocks.values()) < _CHAOTIC else _TIMES_CHAOTIC
            limits = {name: times * max(stocks.get(name, 0.0), usual) + _SLACK for name in errors}
            if not (over := [(errors[name], name) for name in errors if errors[name] > limits[name]]):
                if dtype is None:
                    return f"{max(errors.values()):.0e} {where}"
                return f"{max(errors.values()):.1%} {where}, where stock's are {max(stocks.values()):.1%} from fp32"
        raise Obstacle(f"{where}, {_in_words(*max(over))}, where rounding explains {limits[max(over)[1]]:.1%}")

    def _reference(self, *settings: Any) -> Results:
        try:
            results = self._run(self._subject.stock, *settings)
        except Exception as error:  # a model that can train must not be stopped by sentences that do not suit it
            raise _NoReferenceError(f"code fails on made-up sentences: {error!r}") from error
        if not torch.stack([each.sum() for each in results.values()]).isfinite().all():
            raise _NoReferenceError("loss or gradients are not finite")
        return results

    def _run(
        self,
        loss_of: Callable[[Any, Sentences], torch.Tensor],
        sentences: Sentences,
        layers: Mapping[Module, Sequence[Module]],
        in_fp32: bool,
        fixed: Collection[str],
        scale: float = 1.0,
    ) -> Results:
        subject, device, casts = self._subject, self._device, not in_fp32 and self._autocast is not None
        with Replica(subject.model, device, layers, subject.left_out, in_fp32, fixed) as replica:
            with torch.autocast(device.type, self._autocast, casts, cache_enabled=False), loss_is_private():
                loss = loss_of(replica.model, sentences).float()
            if loss.requires_grad:
                (scale * loss).backward()
            gradients = {name: each.grad for name, each in replica.parameters.items() if each.grad is not None}
            return {_LOSS: loss.detach(), **{name: self._probed(each) / scale for name, each in gradients.items()}}

    def _probed(self, gradient: torch.Tensor) -> torch.Tensor:
        """It has about the gradient's mean square, and two of them differ about as much as their gradients do."""
        if gradient.dim() < 2:
            return gradient.float()
        columns = gradient.shape[1:].numel()
        if columns not in self._probes:
            probes = np.random.default_rng(columns).standard_normal((columns, _PROBES), np.float32) / columns**0.5
            self._probes[columns] = torch.from_numpy(probes).to(self._device)
        return gradient.to_dense().flatten(1).float() @ self._probes[columns]


def _errors(found: Results, expected: Results) -> dict[str, float]:
    """The relative error of each result, which is infinite where that is not a number."""
    names = list(expected | found)
    pairs = [(found.get(name, 0), expected[name] if name in expected else 0 * found[name]) for name in names]
    norms = torch.stack([torch.linalg.vector_norm(each) for own, wanted in pairs for each in (own - wanted, wanted)])
    means = norms.view(-1, 2).cpu().numpy() / np.sqrt([[wanted.numel()] for _, wanted in pairs])
    differences, sizes = (dict(zip(names, column.tolist(), strict=True)) for column in means.T)
    usual, errors = statistics.median(sizes.values()), {}
    for name in names:
        # Some gradients, such as that of the keys' bias, are zero but for rounding.
        floor = max(1e-2 * usual, 0.3 * sizes.get(name.removesuffix("bias") + "weight", 0.0), 1e-30)
        error = differences[name] / max(sizes[name], floor)
        errors[name] = math.inf if math.isnan(error) else error
    return errors


def _in_words(error: float, name: str) -> str:
    what = name if name == _LOSS else f"the gradient of {name}"
    return f"{what} is not finite" if math.isinf(error) else f"{what} differs from stock's by {error:.2%}"


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


@contextlib.contextmanager
def _without_trace(device: torch.device) -> Iterator[None]:
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        without_tf32(),
        sdpa_kernel(_ATTENTION),
        capture.suspended(),
        fp8.enabled(False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # those of stock's code, which the run itself does not call
        try:
            yield
        finally:
            torch.cuda.empty_cache()
