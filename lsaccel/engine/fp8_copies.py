"""FP8 copies of a model's weights, which Adam writes so that the passes need not cast them.

They give the same bits as casting does. They take only a share of the memory that FP8 saves on activations.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping, Sequence

import torch

from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Model
from lsaccel.engine.backend import TorchBackend, backend_for
from lsaccel.engine.batch import SOURCE, TARGET
from lsaccel.engine.flat import FlatParameters
from lsaccel.engine.fp8 import with_fp8
from lsaccel.engine.loss import fp8_gradient_bytes
from lsaccel.engine.storage import locate, stacked
from lsaccel.engine.weights import Weight, as_tensors
from lsaccel.ops.contract import CHUNK, Parameter
from lsaccel.ops.fp8.cast import Scaled
from lsaccel.ops.fp8.weight_copies import SCALE_PITCH, Copies, Matrix, settle_copies

logger = logging.getLogger("lsaccel")

# The allocator often wastes half of the bytes that FP8 saves, and may waste all of a small saving.
_SPENT_SHARE = 0.5
LEAST_ROOM = 80 << 20


class WeightCopies:
    """Gives each weight its `fp8_copy`, and leaves the copies with `flat`, where Adam finds them.

    `starts` has each weight's place in `flat`. Its value may be a shadow of what lies there.
    """

    @torch.inference_mode(False)
    def __init__(self, flat: FlatParameters, starts: Mapping[Parameter, int]) -> None:
        self._flat, self._custody = flat, object()
        values, weights = flat.values, list(starts)
        *firsts, size = itertools.accumulate((weight.value.numel() for weight in weights), initial=0)
        matrices = [
            Matrix(starts[weight], first, *weight.value.shape) for weight, first in zip(weights, firsts, strict=True)
        ]
        self._copies = copies = Copies(
            torch.tensor(matrices, device=values.device),
            values.new_empty(size, dtype=torch.uint8),
            values.new_ones(len(weights), SCALE_PITCH, dtype=torch.float32),
            values.new_ones(len(weights), dtype=torch.int32),
            backend_for(values).dtype(weights[0].value),
        )
        for weight, first, scale in zip(weights, firsts, copies.scales[:, :1], strict=True):
            weight.fp8_copy = Scaled(copies.data[first:][: weight.value.numel()].view(weight.value.shape), scale)
        logger.info("FP8: Adam writes copies of %d weight matrices, in %.0f MiB", len(weights), size / 2**20)

    def follow(self, custody: object | None) -> None:
        """Comes before each pass that reads the copies; `fp8.enabled` describes `custody`."""
        if custody is None or custody is not self._custody or self._flat.fp8_copies is not self._copies:
            self._copies.stale.fill_(1)
            if not self._flat.intact():  # Adam then works without `flat`, and does not find the copies
                custody = None
        self._custody, self._flat.fp8_copies = custody, self._copies

    def settle(self, backend: TorchBackend) -> None:
        settle_copies(backend, self._flat.values, self._copies)


def copies_for(
    model: Model, groups: Mapping[Parameter, Sequence[Weight]], flat: FlatParameters, rows: Sequence[int]
) -> WeightCopies | None:
    """`groups` has the tensors behind each handle. Leaves out those that Adam could not write as one matrix."""
    starts = {}
    for weight in chosen_weights(model, rows):
        buffer, start = locate(stacked(as_tensors(groups[weight])))
        if buffer.data_ptr() == flat.values.data_ptr() and start % CHUNK == 0:
            starts[weight] = start
    return WeightCopies(flat, starts) if starts else None


def chosen_weights(model: Model, rows: Sequence[int]) -> list[Parameter]:
    """Those whose copies fit into what FP8 saves on a batch, which has `rows` for each side."""
    products, chosen = _products(model, rows), list[Parameter]()
    room = _SPENT_SHARE * sum(saved for _, saved in products)
    if room < LEAST_ROOM:
        return []
    for weight in dict.fromkeys(product.weight for product, _ in products):
        if weight.value.numel() <= room:
            chosen.append(weight)
            room -= weight.value.numel()
    return chosen


def _products(model: Model, rows: Sequence[int]) -> list[tuple[Linear, int]]:
    """Those in FP8, each with the bytes that it saves at the peak of a step."""
    products = []
    for side, count in zip((model.encoder, model.decoder), rows, strict=True):
        if side is None:
            continue
        kept = 0 if side.stack.recompute else count
        for sublayer in itertools.chain(*with_fp8(side.stack.layers, count)):
            # An input is kept in one byte instead of two, but attention needs its output in 16 bits as well.
            products += [
                (sublayer.input, kept),
                (sublayer.output, kept if isinstance(sublayer, FeedForward) else -kept),
            ]
    products.append((with_fp8(model.decoder.stack.memory, rows[SOURCE]), rows[SOURCE]))
    saved = [(each, factor * each.weight.value.shape[1]) for each, factor in products if each is not None and each.fp8]
    projection = with_fp8(model.projection, rows[TARGET], fused=True)
    spent = rows[TARGET] * fp8_gradient_bytes(rows[TARGET], projection.outputs)
    return saved + [(projection, -spent)] * projection.fp8
