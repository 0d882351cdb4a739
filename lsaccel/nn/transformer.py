"""`torch.nn`'s Transformer modules with fused forward passes. Arguments, weights and initialisation are torch's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lsaccel.engine.autograd import run_stack
from lsaccel.engine.packing import Packing
from lsaccel.nn.describing import check_layer, describe_stack, runs_as
from lsaccel.nn.masks import hidden_by, is_causal_mask, require_unmasked

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _Sentences(NamedTuple):
    """One argument of `forward`, with its padding mask."""

    name: str
    tensor: Tensor
    padding: Tensor | None

    def packed(self, attention: Any) -> tuple[Packing, Tensor]:
        x, padding = self.tensor, hidden_by(self.padding, f"{self.name}_key_padding_mask")
        if x.dim() not in (2, 3) or x.shape[-1] != attention.embed_dim:
            raise ValueError(
                f"{self.name} must have 2 or 3 dimensions and end in {attention.embed_dim}, not {tuple(x.shape)}"
            )
        if x.dim() == 2:
            x, padding = x[None], None if padding is None else padding[None]
        elif not attention.batch_first:
            x = x.transpose(0, 1)
        packing = Packing.on_device(x.shape[0], x.shape[1], x.device, padding)
        return packing, packing.pack(x)


def _run(
    layers: Sequence[Any],
    final_norm: nn.Module | None,
    sentences: _Sentences,
    mask: Tensor | None,
    is_causal: bool | None,
    memory: _Sentences | None = None,
) -> Tensor:
    attention, memory_rows, cross_spans = layers[0].self_attn, None, None
    packing, rows = sentences.packed(attention)
    spans = packing.self_spans(rows.device, is_causal_mask(mask, is_causal, packing.length, f"{sentences.name}_mask"))
    if memory is not None:
        source, memory_rows = memory.packed(attention)
        cross_spans = packing.cross_spans(rows.device, source)
    describe = functools.partial(describe_stack, layers, final_norm)
    # Each dropout module's own mode sets its rate; this only says whether to draw a seed.
    training = any(part.training for layer in layers for part in layer.children())
    y = packing.unpack(run_stack(describe, rows, spans, training=training, memory=memory_rows, cross_spans=cross_spans))
    if sentences.tensor.dim() == 2:
        return y[0]
    return y if attention.batch_first else y.transpose(0, 1).contiguous()


def _memory(memory: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> _Sentences:
    require_unmasked(mask, "memory_mask")
    if is_causal:
        raise ValueError("memory_is_causal is not supported by the fused kernels")
    return _Sentences("memory", memory, padding)


def _fuses_whole(stack: Any, layer_class: type[nn.Module]) -> bool:
    """Whether the stack can stay packed throughout. If not, torch's own loop calls each layer and its hooks."""
    layers = stack.layers
    if not layers or not all(runs_as(layer, layer_class) for layer in layers):
        return False
    kinds = {(layer.norm_first, layer.self_attn.batch_first, layer.self_attn.in_proj_bias is None) for layer in layers}
    plain_norm = stack.norm is None or (runs_as(stack.norm, nn.LayerNorm) and len(stack.norm.normalized_shape) == 1)
    return len(kinds) == 1 and plain_norm


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, fused. Padded positions come out as zeros."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src.is_nested:  # torch's own stack hands these to its layers in inference
            lengths = [len(sentence) for sentence in src.unbind()]
            padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
            y = self.forward(src.to_padded_tensor(0.0), src_mask, padding.to(src.device), is_causal)
            return torch.nested.as_nested_tensor([rows[:length] for rows, length in zip(y, lengths, strict=True)])
        return _run([self], None, _Sentences("src", src, src_key_padding_mask), src_mask, is_causal)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer`, fused. Padded positions come out as zeros."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        source = _memory(memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        return _run([self], None, _Sentences("tgt", tgt, tgt_key_padding_mask), tgt_mask, tgt_is_causal, source)


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, fused across its layers, which may be given as torch's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convert(self)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if not _fuses_whole(self, TransformerEncoderLayer):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        return _run(list(self.layers), self.norm, _Sentences("src", src, src_key_padding_mask), mask, is_causal)


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder`, fused across its layers, which may be given as torch's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convert(self)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if not _fuses_whole(self, TransformerDecoderLayer):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        source = _memory(memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        target = _Sentences("tgt", tgt, tgt_key_padding_mask)
        return _run(list(self.layers), self.norm, target, tgt_mask, tgt_is_causal, source)


class Transformer(nn.Transformer):
    """`torch.nn.Transformer`, with a fused encoder and decoder."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convert(self)


_LAYERS = (TransformerEncoderLayer, TransformerDecoderLayer)
_TWINS: dict[type, type] = {
    twin.__bases__[0]: twin for twin in (*_LAYERS, TransformerEncoder, TransformerDecoder, Transformer)
}


def convert(model: ModuleT) -> ModuleT:
    """Fuses every `torch.nn.Transformer*` module in `model`, in place, and returns `model`.

    The parameters stay the same objects, so optimizers and checkpoints keep working. Subclasses keep their
    own code. A ValueError, which leaves the model untouched, says what stands in the way.
    """
    modules = dict(model.named_modules())
    layers = {name: module for name, module in modules.items() if _TWINS.get(type(module), type(module)) in _LAYERS}
    if not layers and not isinstance(model, tuple(_TWINS.values())):
        raise ValueError("the model has no torch.nn.TransformerEncoderLayer or TransformerDecoderLayer to convert")
    for name, layer in layers.items():
        try:
            check_layer(layer)
        except ValueError as error:
            raise ValueError(f"cannot convert {name or 'the layer'}: {error}") from None
    for module in modules.values():
        module.__class__ = _TWINS.get(type(module), type(module))
    return model
