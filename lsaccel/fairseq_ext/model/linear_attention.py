"""Gated linear attention in the place of a fairseq layer's self-attention, and the options that ask for it."""

# fairseq reads the annotations of its dataclasses, so they are not postponed here.
import argparse
from dataclasses import dataclass, field
from typing import Any, Optional

import torch
from fairseq.dataclass import ChoiceEnum
from fairseq.incremental_decoding_utils import FairseqIncrementalState
from fairseq.models.transformer_lm import TransformerLanguageModelConfig
from fairseq.utils import safe_getattr

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.model import masks
from lsaccel.fairseq_ext.options import logger
from lsaccel.nn.linear_attention import GatedLinearAttention, project

OPTIONS = ("encoder_self_attention", "decoder_self_attention", "gla_heads")
_KINDS = ["softmax", "gla"]
_KIND_HELP = "gla is gated linear attention (default: softmax)"
_HEADS_HELP = "heads of gated linear attention (default: as --encoder-attention-heads and --decoder-attention-heads)"
_STATE = "linear_attention"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in ("encoder", "decoder"):
        parser.add_argument(f"--{side}-self-attention", choices=_KINDS, help=_KIND_HELP)
    parser.add_argument("--gla-heads", type=int, metavar="N", help=_HEADS_HELP)


Kind: Any = ChoiceEnum(_KINDS)


@dataclass
class LanguageModelConfig(TransformerLanguageModelConfig):
    decoder_self_attention: Kind = field(default="softmax", metadata={"help": _KIND_HELP})
    gla_heads: Optional[int] = field(default=None, metadata={"help": _HEADS_HELP})  # noqa: UP045


class LinearAttention(GatedLinearAttention):
    """Answers the calls that stock's layers make of `MultiheadAttention`, where they run their own `forward`."""

    def __init__(self, embed_dim: int, num_heads: int, bidirectional: bool) -> None:
        super().__init__(embed_dim, num_heads, bidirectional=bidirectional)
        self._states = FairseqIncrementalState()  # names this module's entry in a decoder's state

    def forward(  # type: ignore[override]
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        incremental_state: Any = None,
        need_weights: bool = False,
        attn_mask: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, None]:
        if need_weights or key is not query or value is not query:
            raise UserError("gated linear attention takes one input, and has no attention weights to return")
        if attn_mask is not None and (self.gk_proj_reverse is not None or not masks.is_causal(attn_mask, len(query))):
            raise UserError("gated linear attention cannot follow an attention mask of your own; use softmax attention")
        padding = None if key_padding_mask is None else key_padding_mask.bool()
        if incremental_state is not None:
            return self._continue(query, padding, incremental_state), None
        return super().forward(query.transpose(0, 1), padding).transpose(0, 1).contiguous(), None

    def _continue(self, x: torch.Tensor, padding: torch.Tensor | None, incremental_state: Any) -> torch.Tensor:
        """The recurrence itself, a token at a time, for a decoder that the fused cache cannot serve."""
        wide = torch.promote_types(x.dtype, torch.float32)
        query, key, value, gate, log_decay = project(self, x)
        state, outputs = self._get_input_buffer(incremental_state).get("state", 0), []
        for step in range(len(x)):
            q, k, v, g = (tensor[step].to(wide) for tensor in (query, key, value, log_decay))
            real = 1 if padding is None else padding[:, step, None, None].logical_not()
            state = (g * real).exp()[..., None] * state + (k * real)[..., None] * v[..., None, :]
            outputs.append((q[..., None] * state).sum(dim=2) * real * q.shape[2] ** -0.5)
        self._states.set_incremental_state(incremental_state, _STATE, {"state": state})
        return self.o_proj(self.g_norm_swish_gate(torch.stack(outputs).to(value.dtype), gate).flatten(2))

    def _get_input_buffer(self, incremental_state: Any) -> dict[str, Any]:
        return self._states.get_incremental_state(incremental_state, _STATE) or {}

    def reorder_incremental_state(self, incremental_state: Any, new_order: torch.Tensor) -> None:
        if buffer := self._get_input_buffer(incremental_state):
            buffer["state"] = buffer["state"].index_select(0, new_order)


def replace_self_attention(model: Any, args: Any) -> Any:
    """Puts linear attention into each layer of the sides that `args` names, and returns the model."""
    present = [side for side in ("encoder", "decoder") if hasattr(model, side)]
    kinds = {side: str(safe_getattr(args, f"{side}_self_attention", "softmax")) for side in present}
    if unknown := set(kinds.values()) - set(_KINDS):
        raise UserError(f"self-attention is softmax or gla, not {unknown.pop()}")
    sides = [side for side, kind in kinds.items() if kind == "gla"]
    given_heads = safe_getattr(args, "gla_heads")
    if given_heads is not None and not sides:
        raise UserError("--gla-heads needs --encoder-self-attention gla or --decoder-self-attention gla")
    for side in sides:
        conflicts = ["quant_noise_pq", f"{side}_xformers_att_config", *["cross_self_attention"] * (side == "decoder")]
        for name in conflicts:
            if safe_getattr(args, name):
                raise UserError(f"--{name.replace('_', '-')} cannot be used with --{side}-self-attention gla")
        width, heads = (getattr(args, f"{side}_{name}") for name in ("embed_dim", "attention_heads"))
        heads = heads if given_heads is None else given_heads
        if heads < 1 or width % (2 * heads):
            raise UserError(
                f"gated linear attention has keys of half of --{side}-embed-dim {width}, which {heads} heads "
                "do not divide; choose another number with --gla-heads"
            )
        for layer in getattr(model, side).layers.children():
            if "self_attn" not in dict(layer.named_children()):
                raise UserError(f"--{side}-self-attention gla cannot reach into a {type(layer).__name__}")
            layer.self_attn = LinearAttention(width, heads, bidirectional=side == "encoder")
        logger.info("the %s's self-attention is gated linear attention with %d heads", side, heads)
        if safe_getattr(args, "attention_dropout"):
            logger.warning("--attention-dropout does not apply to it, since it has no attention weights")
    return model
