"""Saving and resuming, so that a run can move between stock fairseq and lsaccel and resume exactly."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from fairseq.dataclass.configs import FairseqConfig
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from fairseq.optim import FairseqBMUF, FP16Optimizer
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.format import (
    FORMAT,
    RECORD,
    Layout,
    State,
    fits,
    has_more_rows,
    is_positional,
    read_record,
    rearrange,
    with_copies,
    without_copies,
)

# Stored name -> attribute of fairseq's loss scaler. Stock saves only the scale itself.
_SCALER_COUNTERS = {
    "updates": "_iter",
    "last_overflow": "_last_overflow_iter",
    "last_rescale": "_last_rescale_iter",
    "overflows_since_rescale": "_overflows_since_rescale",
}


def optimized_parameters(trainer: Any) -> dict[str, torch.nn.Parameter]:
    """The parameters that fairseq hands to an optimizer, in its order."""
    criterion = ((f"criterion:{name}", p) for name, p in trainer.get_criterion().named_parameters())
    return {name: p for name, p in (*trainer.get_model().named_parameters(), *criterion) if p.requires_grad}


def stock_name(component: object) -> str:
    """The class name that stock fairseq would have stored for this criterion or optimizer."""
    own = getattr(component, "stock_class_name", None)
    return own or next(cls.__name__ for cls in type(component).__mro__ if cls.__module__.split(".")[0] != "lsaccel")


def wrap_state_dict(stock_state_dict: Callable[[Any], State]) -> Callable[[Any], State]:
    def state_dict(trainer: Any) -> State:
        checkpoint = stock_state_dict(trainer)
        OptimizerRecord(trainer).add_to(checkpoint)
        return checkpoint

    return state_dict


def prepare_resume(trainer: Any) -> None:
    """Makes a newly built optimizer, fused or stock, resume from what either kind saved."""
    OptimizerRecord(trainer).accept_stock_names(trainer._optim_history)
    owner = weakref.proxy(trainer)  # a cycle would keep a discarded optimizer's GPU memory

    def load_state_dict(state_dict: State, optimizer_overrides: State | None = None) -> None:
        OptimizerRecord(owner).load(state_dict, optimizer_overrides)

    def load_schedule(state_dict: State) -> None:
        try:
            type(owner.lr_scheduler).load_state_dict(owner.lr_scheduler, state_dict)
        except KeyError:
            raise UserError(
                "The checkpoint was trained with another --lr-scheduler. Add --reset-lr-scheduler."
            ) from None

    trainer.optimizer.load_state_dict = load_state_dict
    trainer.lr_scheduler.load_state_dict = load_schedule


def refuse_other_optimizer(path: str, checkpoint: State, cfg: FairseqConfig) -> None:
    """Stock compares only class names, and in 16 bits, under --amp and under BMUF those are a wrapper's."""
    if checkpoint.get("last_optimizer_state") is None:
        return
    saved, present = _optimizer_name(getattr(checkpoint.get("cfg"), "optimizer", None)), _optimizer_name(cfg.optimizer)
    if saved and present and saved != present:
        raise UserError(
            f"{path} holds the state of --optimizer {saved}, but this run uses {present}. "
            "Use the same one, or keep only the weights with --reset-optimizer."
        )


def _optimizer_name(settings: object) -> str:
    name = str(getattr(settings, "_name", None) or getattr(settings, "optimizer", None) or "").removeprefix("ls_")
    groups = getattr(settings, "groups", None)
    if name == "composite" and groups:
        return f"{name} ({', '.join(f'{key}: {_optimizer_name(groups[key].optimizer)}' for key in sorted(groups))})"
    return name


class OptimizerRecord:
    """What a checkpoint says about a trainer's present optimizer, fused or stock."""

    def __init__(self, trainer: Any) -> None:
        wrapped = isinstance(trainer.optimizer, FairseqBMUF)
        self._optimizer = trainer.optimizer._optimizer if wrapped else trainer.optimizer
        self._named = {"criterion_name": trainer.get_criterion(), "optimizer_name": trainer.optimizer}
        self._parameters = optimized_parameters(trainer)
        self._layout: Layout = {name: list(p.shape) for name, p in self._parameters.items()}
        self._encoder_layers = {
            path: [module.embed_dim, module.fc1.out_features]
            for path, module in trainer.get_model().named_modules()
            if isinstance(module, TransformerEncoderLayerBase) and hasattr(module.fc1, "out_features")
        }
        scaler = getattr(self._optimizer, "scaler", None)
        self._scaler = scaler if isinstance(scaler, DynamicLossScaler) else None
        self._stock_wrapper = isinstance(self._optimizer, FP16Optimizer)
        self._flat = self._stock_wrapper and self._optimizer.has_flat_params
        distributed = trainer.cfg.distributed_training
        by_fairscale = distributed.zero_sharding != "none" and not hasattr(self._optimizer, "master_weights")
        self._sharded = trainer.is_fsdp or by_fairscale or distributed.pipeline_model_parallel

    def accept_stock_names(self, history: list[State] | None) -> None:
        """On resuming, the trainer compares the stored class names with its own criterion's and optimizer's."""
        for key, component in self._named.items():
            if history and history[-1].get(key) == stock_name(component):
                history[-1][key] = type(component).__name__

    def add_to(self, checkpoint: State) -> None:
        """Completes what `Trainer.state_dict` returned."""
        checkpoint["optimizer_history"] = history = [dict(entry) for entry in checkpoint["optimizer_history"]]
        for entry in history:
            for key, component in self._named.items():
                if entry.get(key) == type(component).__name__:
                    entry[key] = stock_name(component)
        state = checkpoint.get("last_optimizer_state")
        if self._sharded or not is_positional(state) or not fits(state, self._layout):
            return
        counters = _SCALER_COUNTERS if self._scaler else {}
        state[RECORD] = {
            "format": FORMAT,
            "parameters": self._layout,
            "encoder_layers": self._encoder_layers,
            "masters": self._masters(),
            "scaler": {name: getattr(self._scaler, attribute) for name, attribute in counters.items()},
        }

    def load(self, state: State, optimizer_overrides: State | None) -> None:
        """Loads state that stock or lsaccel saved, with or without the encoder's unused weight copies."""
        outer = self._named["optimizer_name"]
        load = functools.partial(type(outer).load_state_dict, outer)
        if self._sharded or not is_positional(state):
            return load(state, optimizer_overrides)
        record = read_record(state)
        load(rearrange(state, self._saved_layout(state, record), self._layout, self._flat), optimizer_overrides)
        if record is None:
            return
        for name, master in self._masters().items():
            if name in record["masters"]:
                # Weights that were changed after the save, as by checkpoint averaging, outrank their masters.
                saved, weight = record["masters"][name].to(master.device), self._parameters[name].detach()
                if has_more_rows(weight.shape, saved.shape):
                    saved = torch.cat([saved, weight[len(saved) :].float()])
                master.copy_(torch.where(saved.to(weight.dtype) == weight, saved, weight.float()))
        for name, value in record["scaler"].items() if self._scaler else ():
            setattr(self._scaler, _SCALER_COUNTERS[name], value)

    def _saved_layout(self, state: State, record: State | None) -> Layout:
        used = without_copies(self._layout, list(self._encoder_layers))
        if record is not None:
            saved = without_copies(record["parameters"], list(self._encoder_layers))
            differing = [name for name in used | saved if used.get(name) != saved.get(name)]
            # The weights have loaded, so a table that has grown is one whose dictionary was appended to.
            differing = [name for name in differing if not has_more_rows(used.get(name, ()), saved.get(name, ()))]
            if not differing:
                return record["parameters"]
            detail = f"they differ in {', '.join(differing[:3])}{', ...' * (len(differing) > 3)}"
        else:
            for layout in (self._layout, with_copies(used, self._encoder_layers), used):
                if fits(state, layout):
                    return layout
            detail = "their number or size differs"
        raise UserError(
            f"The checkpoint's optimizer state is for other parameters than this run trains ({detail}). "
            "Train the same parameters, or keep only the weights with --reset-optimizer."
        )

    def _masters(self) -> dict[str, torch.Tensor]:
        """Views of the fp32 weights behind 16-bit parameters."""
        if self._flat:
            (joined,) = self._optimizer.fp32_params.values()
            pieces = joined.detach().split([p.numel() for p in self._parameters.values()])
            masters = [piece.view(shape) for piece, shape in zip(pieces, self._layout.values(), strict=True)]
        elif self._stock_wrapper:
            masters = [master.detach() for master in self._optimizer.fp32_params]
        else:
            masters = self._optimizer.master_weights() if hasattr(self._optimizer, "master_weights") else []
        return {name: master for name, master in zip(self._layout, masters, strict=False) if master is not None}
