"""fairseq 0.12.2 gives each encoder layer a second, untrained copy of its weights, for an inference fast path.

That path calls a private torch function whose signature has changed, so it is kept off. Other fairseq versions have
no copies, so a layer loads weights that were saved with or without them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

Model = TypeVar("Model")

# In the order in which a layer registers them. They precede the parameters of the layer's sub-modules.
WEIGHT_COPIES = (
    "in_proj_weight",
    "in_proj_bias",
    "out_proj_weight",
    "out_proj_bias",
    "fc1_weight",
    "fc1_bias",
    "fc2_weight",
    "fc2_bias",
)


def strip_weight_copies(model: Model) -> Model:
    """Remove the unused copies from every stock encoder layer in ``model``, in place, and return it.

    Call it before the optimizer is built. The model's results do not change.
    """
    for _, layer, name in list(_copies(model)):
        delattr(layer, name)
    return model


def weight_copy_names(model: Any) -> list[str]:
    """The copies' names, as ``model.named_parameters()`` gives them."""
    return [f"{path}.{name}".lstrip(".") for path, _, name in _copies(model)]


def _copies(model: Any) -> Iterator[tuple[str, Any, str]]:
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    for path, layer in model.named_modules():
        if isinstance(layer, TransformerEncoderLayerBase):
            yield from ((path, layer, name) for name in WEIGHT_COPIES if name in layer._parameters)


def repair() -> None:
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    stock_load = TransformerEncoderLayerBase._load_from_state_dict

    @functools.wraps(stock_load)
    def load(layer: Any, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if WEIGHT_COPIES[0] in layer._parameters:
            stock_load(layer, state_dict, prefix, *args, **kwargs)  # fills the copies from the real weights
            layer.load_to_BT = False
            return
        for name in WEIGHT_COPIES:
            state_dict.pop(prefix + name, None)
        super(TransformerEncoderLayerBase, layer)._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    TransformerEncoderLayerBase._load_from_state_dict = load
