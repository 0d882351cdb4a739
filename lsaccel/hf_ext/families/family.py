"""What the rest of the package needs to know about one architecture."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel, activations

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Model, Side
from lsaccel.engine.params.weights import Bind
from lsaccel.ops.attention import Heads
from lsaccel.ops.layer_norm import Norm

# The fields that both kinds of attention have after their first: output, heads, norm and the two dropout rates.
AttentionSettings = tuple[Linear, Heads, Norm, float, float]

# Transformers' activation modules, and the names that `ops.activation` has for them.
ACTIVATIONS = {
    torch.nn.ReLU: "relu",
    torch.nn.SiLU: "silu",
    torch.nn.Tanh: "tanh",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    activations.GELUTanh: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu_squared",
    activations.LinearActivation: "linear",
}


class Family(abc.ABC):
    """A `stack` is the model's encoder or its decoder."""

    fits_fp16 = True  # whether the residual stream stays in its range
    torch_modules: tuple[type, ...] = ()  # those that its layers have besides products, tables and activations

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    @property
    def model_class(self) -> type[PreTrainedModel]:
        return getattr(transformers, self._class_name)

    @abc.abstractmethod
    def stacks(self, model: PreTrainedModel) -> tuple[PreTrainedModel, PreTrainedModel]:
        """The encoder and the decoder."""

    @abc.abstractmethod
    def layers(self, stack: PreTrainedModel) -> Sequence[torch.nn.Module]: ...

    @abc.abstractmethod
    def describe_stack(self, stack: PreTrainedModel, bind: Bind) -> Side: ...

    @abc.abstractmethod
    def describe_projection(self, model: PreTrainedModel, bind: Bind) -> Linear: ...

    @abc.abstractmethod
    def shift_labels(self, model: PreTrainedModel, labels: torch.Tensor) -> torch.Tensor:
        """The decoder's input for these labels."""

    def describe(self, model: PreTrainedModel, bind: Bind) -> Model:
        encoder, decoder = (self.describe_stack(stack, bind) for stack in self.stacks(model))
        return Model(encoder, decoder, self.describe_projection(model, bind), self.feature_scale(model))

    def feature_scale(self, model: PreTrainedModel) -> float:
        """Multiplies the decoder's output before the projection."""
        return 1.0

    def positions(self, stack: PreTrainedModel, ids: np.ndarray) -> np.ndarray:
        """Of `[batch, length]` ids, counted from the description's `first_position`. Padding counts, as in stock."""
        return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)

    def positionless_token(self, stack: PreTrainedModel) -> int | None:
        """The token, if any, that takes no position wherever it stands."""
        return None

    def most_positions(self, stack: PreTrainedModel) -> float:
        return math.inf

    def make_room(self, stack: PreTrainedModel, length: int) -> None:  # noqa: B027
        """Lengthens a position table that stock would lengthen."""

    def obstacle(self, stack: PreTrainedModel) -> str | None:
        """A setting of the stack that the engine does not have."""
        return None

    def _recomputes(self, stack: PreTrainedModel) -> bool:
        return any(layer.gradient_checkpointing for layer in self.layers(stack))
