"""`torch.nn`'s Transformer modules with fused forward passes. Arguments, weights and initialisation are torch's."""

from __future__ import annotations

import contextlib
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lsaccel.engine.checks.provenance import change_in_function
from lsaccel.engine.run.fp8 import enabled as fp8_enabled
from lsaccel.nn.describing import check_layer
from lsaccel.nn.masks import require_unmasked
from lsaccel.nn.running import Sentences, drop_runner, runner_for
from lsaccel.nn.tracing import untraced
from lsaccel.nn.unpickling import SeparatesStorage

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _memory(memory: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Sentences:
    require_unmasked(mask, "memory_mask")
    if is_causal:
        raise ValueError("memory_is_causal is not supported by the fused kernels")
    return Sentences("memory", memory, padding)


def _fp8_as_asked(module: Any) -> contextlib.AbstractContextManager[object]:
    return fp8_enabled() if module._uses_fp8 and module.training else contextlib.nullcontext()


class TransformerEncoderLayer(nn.TransformerEncoderLayer, SeparatesStorage):
    """`torch.nn.TransformerEncoderLayer`, fused. Padded positions come out as zeros."""

    _uses_graphs = True
    _uses_fp8 = False

    @untraced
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
        source = Sentences("src", src, src_key_padding_mask)
        with _fp8_as_asked(self):
            return runner_for(self, [self])(source, src_mask, is_causal, None, self._uses_graphs)


class TransformerDecoderLayer(nn.TransformerDecoderLayer, SeparatesStorage):
    """`torch.nn.TransformerDecoderLayer`, fused. Padded positions come out as zeros."""

    _uses_graphs = True
    _uses_fp8 = False

    @untraced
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
        target = Sentences("tgt", tgt, tgt_key_padding_mask)
        with _fp8_as_asked(self):
            return runner_for(self, [self])(target, tgt_mask, tgt_is_causal, source, self._uses_graphs)


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, fused across its layers, which may be given as torch's own."""

    _uses_graphs = True
    _uses_fp8 = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convert(self)

    @untraced
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        runner = runner_for(self, list(self.layers), self.norm)
        if not (runner.can_join(TransformerEncoderLayer) and not change_in_function("torch", super().forward)):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        with _fp8_as_asked(self):
            return runner(Sentences("src", src, src_key_padding_mask), mask, is_causal, None, self._uses_graphs)


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder`, fused across its layers, which may be given as torch's own."""

    _uses_graphs = True
    _uses_fp8 = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convert(self)

    @untraced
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
        runner = runner_for(self, list(self.layers), self.norm)
        if not (runner.can_join(TransformerDecoderLayer) and not change_in_function("torch", super().forward)):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        source = _memory(memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        target = Sentences("tgt", tgt, tgt_key_padding_mask)
        with _fp8_as_asked(self):
            return runner(target, tgt_mask, tgt_is_causal, source, self._uses_graphs)


class Transformer(nn.Transformer):
    """`torch.nn.Transformer`, with a fused encoder and decoder."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convert(self)


_LAYERS = (TransformerEncoderLayer, TransformerDecoderLayer)
_RUNNING = (*_LAYERS, TransformerEncoder, TransformerDecoder)
_FUSED: dict[type, type] = {fused.__bases__[0]: fused for fused in (*_RUNNING, Transformer)}


def convert(model: ModuleT, *, graphs: bool | None = None, fp8: bool | None = None) -> ModuleT:
    """Fuses every `torch.nn.Transformer*` module in `model`, in place, and returns `model`.

    The parameters stay the same objects, so optimizers and checkpoints keep working. Subclasses keep their
    own code. A ValueError, which leaves the model untouched, says what stands in the way.

    On a GPU the fused modules replay CUDA graphs. `graphs=False` turns that off and frees the graphs, also in a
    model that is fused already, and `graphs=True` turns it on again.

    `fp8=True` runs large products in FP8 while the model trains in 16 bits, and `fp8=False` ends that.
    """
    modules = dict(model.named_modules())
    layers = {name: module for name, module in modules.items() if _FUSED.get(type(module), type(module)) in _LAYERS}
    if not layers and not any(isinstance(module, tuple(_FUSED.values())) for module in modules.values()):
        if any(kind.__module__.startswith("transformers.") for each in modules.values() for kind in type(each).__mro__):
            raise ValueError("this is a Hugging Face transformers model; convert it with lsaccel.hf_ext.convert")
        raise ValueError("the model has no torch.nn.TransformerEncoderLayer or TransformerDecoderLayer to convert")
    for name, layer in layers.items():
        try:
            check_layer(layer)
        except ValueError as error:
            raise ValueError(f"cannot convert {name or 'the layer'}: {error}") from None
    for module in modules.values():
        module.__class__ = _FUSED.get(type(module), type(module))
        if (graphs, fp8) != (None, None) and isinstance(module, _RUNNING):
            module._uses_graphs = module._uses_graphs if graphs is None else graphs
            module._uses_fp8 = module._uses_fp8 if fp8 is None else fp8
            drop_runner(module)
    return model
