"""What the rest of the package needs to know about one architecture."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel, activations

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Model, Side
from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.params.weights import Bind
from lsaccel.hf_ext.families.modules import outputs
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


class Source(NamedTuple):
    """What a model's first fused stack is given."""

    values: Any  # an array of `[batch, length]` token ids, or a tensor of `[batch, length, width]` features
    real: np.ndarray  # `[batch, length]`, and false at padding

    @classmethod
    def of(cls, features: torch.Tensor, mask: torch.Tensor | None = None, encoder: Any = None) -> Source:
        """`mask` is that of the audio, which `encoder` has shortened to these features."""
        if mask is None:
            return cls(features, np.ones(features.shape[:2], bool))
        shortened = encoder._get_feature_vector_attention_mask(features.shape[1], torch.from_numpy(on_host(mask)))
        return cls(features, shortened.numpy() != 0)


class Part(NamedTuple):
    """How much of a stack is described. Under FSDP only one part's weights are at hand at a time."""

    embedding: bool = True
    layers: slice = slice(None)
    output: bool = True  # what follows the last layer


WHOLE = Part()


class Family(abc.ABC):
    """A `stack` is the model's encoder or its decoder."""

    torch_modules: tuple[type, ...] = ()  # those that its layers have besides products, tables and activations
    head_name = "lm_head"
    source_names: tuple[str, ...] = ("input_ids", "attention_mask")  # a family with no `input_ids` has a `front`

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    @property
    def model_class(self) -> type[PreTrainedModel]:
        return getattr(transformers, self._class_name)

    @property
    def stock_files(self) -> tuple[str, ...]:
        """The names of the Python modules that define its layers."""
        return (self.model_class.__module__,)

    @abc.abstractmethod
    def stacks(self, model: PreTrainedModel) -> Sequence[PreTrainedModel]:
        """Those that the engine runs: the encoder, unless `front` calls it, and the decoder."""

    def encoder(self, model: PreTrainedModel) -> PreTrainedModel | None:
        stacks = self.stacks(model)
        return stacks[0] if len(stacks) > 1 else None

    def decoder(self, model: PreTrainedModel) -> PreTrainedModel:
        return self.stacks(model)[-1]

    def wrappers(self, model: PreTrainedModel) -> Sequence[torch.nn.Module]:
        """The modules between the model and its stacks, which a whole step does not call."""
        return () if model.base_model is model else (model.base_model,)

    def head(self, model: PreTrainedModel) -> Any:
        """The module that makes the logits."""
        return getattr(model, self.head_name)

    def vocabulary(self, model: PreTrainedModel) -> int:
        return outputs(self.head(model))

    def front(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Source:
        """Makes features of a source that is not token ids, with stock's modules and under autograd."""
        raise NotImplementedError

    def attended(self, model: PreTrainedModel, encoded: torch.Tensor, mask: torch.Tensor | None) -> Source:
        """What the decoder attends to, given the encoder's output and the model's `attention_mask`."""
        return Source.of(encoded) if mask is None else Source(encoded, on_host(mask.bool()))

    def returns_cache(self, model: PreTrainedModel, source: object) -> bool:
        """Whether `generate` hands the caller its cache under `return_dict_in_generate`."""
        return True

    def called_modules(self, model: PreTrainedModel) -> Sequence[torch.nn.Module]:
        """Those that `front` calls. They are not described, so they may be changed in any way."""
        return ()

    def augment(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """What the model does to its source before its encoder sees it."""
        return inputs

    @abc.abstractmethod
    def layers(self, stack: PreTrainedModel) -> Sequence[torch.nn.Module]: ...

    @abc.abstractmethod
    def describe_stack(self, stack: PreTrainedModel, bind: Bind, part: Part = WHOLE) -> Side: ...

    @abc.abstractmethod
    def final_norm(self, stack: PreTrainedModel) -> torch.nn.Module | None: ...

    def shared_weights(self, stack: PreTrainedModel) -> Sequence[torch.Tensor]:
        """Those of the first layer that the other layers use too."""
        return ()

    @abc.abstractmethod
    def describe_projection(self, model: PreTrainedModel, bind: Bind) -> Linear: ...

    @abc.abstractmethod
    def shift_labels(self, model: PreTrainedModel, labels: torch.Tensor) -> torch.Tensor:
        """The decoder's input for these labels."""

    def describe(self, model: PreTrainedModel, bind: Bind) -> Model:
        encoder, decoder = (None, *(self.describe_stack(stack, bind) for stack in self.stacks(model)))[-2:]
        assert decoder is not None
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
