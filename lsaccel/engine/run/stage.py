"""What toolkits call: one side with the user's code around it, or the whole step with nothing between its parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.sublayer import Tap
from lsaccel.engine.backend import draw_seed
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.batch.tokens import Features, Kept, PackedBatch, Tokens
from lsaccel.engine.params.flat import flatten_by_type
from lsaccel.engine.params.layout import Describe
from lsaccel.engine.params.weights import Bind
from lsaccel.engine.run.chain import Call, Chain
from lsaccel.ops.cross_entropy import Smoothing

_HOST = torch.device("cpu")


class Output(NamedTuple):
    features: torch.Tensor  # [rows, width]
    taps: torch.Tensor | None  # [taps, rows, width]


class Stage(Chain):
    """Runs the side that `describe` presents. `taps` are places at which the residual stream is handed back too."""

    def __init__(
        self,
        name: str,
        describe: Callable[[Bind], Side],
        taps: Sequence[Tap] = (),
        max_tokens: int | None = None,
        linked: bool = False,
    ) -> None:
        super().__init__(name, functools.partial(_alone, describe), max_tokens, linked, taps)

    def __call__(
        self,
        x: torch.Tensor | Tokens,
        packing: Packing,
        device: torch.device,
        *,
        causal: bool,
        drops: bool,
        memory: torch.Tensor | None = None,
        source: Packing | None = None,
        kept: Kept = None,
    ) -> Output:
        """`x` is tokens if the side has an embedding, and `[packing.rows, width]` features otherwise.

        `memory` is the `[source.rows, width]` features that a decoder attends to. `drops` turns dropout on.
        """
        encoded = None if memory is None or source is None else Features(source, memory)
        target, seed = x if isinstance(x, Tokens) else Features(packing, x), draw_seed(device) if drops else None
        result, _ = self.run(Call(encoded, target, device, causal, seed, (None, kept)))
        return Output(*result) if self._taps else Output(result, None)


class TrainingStep(Chain):
    """The summed loss of `module`, which `describe` presents. Dropout follows the module's mode."""

    def __init__(
        self,
        module: torch.nn.Module,
        describe: Describe,
        smoothing: Smoothing,
        graphs: bool = True,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__("the model", describe, max_tokens, linked=True, smoothing=smoothing)
        self.graphs, self._module = graphs, module

    def __call__(
        self, batch: PackedBatch, kept: tuple[Kept, Kept] = (None, None), seed: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and the detached sums of loss, negative log-likelihood and correct predictions.

        `kept` is LayerDrop's choice for the encoder and for the decoder. `seed` is dropout's, in training mode;
        by default it is drawn from PyTorch's CPU generator.
        """
        if not self._module.training:
            seed = None
        elif seed is None:
            seed = int(draw_seed(_HOST))
        device = next(self._module.parameters()).device if self._ahead is None else self._ahead.call.device
        loss, totals = self.run(Call(batch.source, batch.target, device, True, seed, kept))
        assert totals is not None
        return loss, totals

    def start_ahead(self, batch: PackedBatch, device: torch.device) -> None:
        """Starts the forward pass of an update's first batch, so that the device works while the caller gets ready.

        Until its call for that batch, or `forget_ahead`, the caller must leave the weights' values as they are. It must
        clear the gradients before the backward pass.
        """
        if self._last_job is not None:
            state = torch.get_rng_state()
            seed = int(draw_seed(_HOST))  # the one that the call will draw
            torch.set_rng_state(state)
            self._start_ahead(Call(batch.source, batch.target, device, True, seed))

    def _lay_out(self) -> None:
        flatten_by_type(self._module, recount=True)


def _alone(describe: Callable[[Bind], Side], bind: Bind) -> Model:
    return Model(None, describe(bind))
