"""The `forward` method of a converted model. Its gradients go through autograd, so any training loop can use it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import Seq2SeqLMOutput

from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.batch.tokens import FILLER, check_ids, value_range
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.run.parts import run_loss
from lsaccel.hf_ext.inputs import IGNORED, pack_source, read_batch, read_source
from lsaccel.hf_ext.runner import Runner, runner_for
from lsaccel.hf_ext.sharding import as_forward_of
from lsaccel.hf_ext.stacks import encode, inspection_defaults, named_arguments, rehearse_before_training, run_stack
from lsaccel.ops.cross_entropy import Smoothing

LOSS_ONLY = "_lsaccel_loss_only"  # the attribute in which `convert` keeps that choice
_HARMLESS = ("return_dict", "num_items_in_batch")  # stock's loss does not read the second either
_wanted_smoothing = ContextVar[float | None]("wanted smoothing", default=None)


@contextlib.contextmanager
def loss_alone(label_smoothing: float) -> Iterator[None]:
    """For a trainer that must call the model through a wrapper: as `loss_only`, and with the labels smoothed."""
    token = _wanted_smoothing.set(label_smoothing)
    try:
        yield
    finally:
        _wanted_smoothing.reset(token)


@torch.compiler.disable
def model_forward(model: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    runner, arguments = runner_for(model), named_arguments(type(model), args, kwargs)
    rehearse_before_training(runner)
    has_labels = arguments.get("labels") is not None
    if arguments.get("use_cache") is None and (has_labels or model.training):
        arguments["use_cache"] = False  # as BART does; a cache would need stock's decoder
    if has_labels and model.training:
        try:
            output = _training_forward(runner, inspection_defaults(model) | arguments)
        except Obstacle as reason:
            runner.warn_once("the loss", reason)
        else:
            return output.to_tuple() if arguments.get("return_dict", model.config.return_dict) is False else output
    return type(model).forward(model, **arguments)


def _training_forward(runner: Runner, arguments: Mapping[str, object]) -> Seq2SeqLMOutput:
    model, family, epsilon = runner.model, runner.family, _wanted_smoothing.get()
    loss_only = epsilon is not None or getattr(model, LOSS_ONLY, False)
    is_sharded = runner.check_forward().is_sharded
    batch = read_batch(model, family, {name: value for name, value in arguments.items() if name not in _HARMLESS})
    scored = batch.labels != IGNORED
    check_ids("target", value_range(batch.labels[scored]), family.vocabulary(model))
    given = read_source(model, family, family.augment(model, arguments))
    source = pack_source(given)
    target = batch.packing(every_position=not loss_only)
    memory = encode(runner, given, source)
    features = run_stack(runner, family.decoder(model), batch.previous, target, memory, source)

    rows = target.select(scored).nonzero()[0] if scored.any() else np.zeros(1, np.int64)
    labels = to_device(target.select(np.where(scored, batch.labels, FILLER))[rows].astype(np.int32), features.device)
    head, scale = family.head(model), family.feature_scale(model)
    smoothing = Smoothing.over_all(epsilon or 0.0, family.vocabulary(model))

    def project(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        labelled = features.index_select(0, to_device(rows, features.device))
        describe = functools.partial(family.describe_projection, model)
        loss = run_loss(describe, labelled, labels, smoothing, scale, is_sharded) / int(scored.sum())
        # The loss does not depend on the logits, so they cost a backward pass only if the caller uses them.
        return loss, None if loss_only else type(head).forward(head, target.unpack(features) * scale)

    loss, logits = as_forward_of([head] if is_sharded else [], project)(features)
    if loss_only:
        return Seq2SeqLMOutput(loss=loss)
    if hasattr(model, "final_logits_bias"):
        logits = logits + model.final_logits_bias
    return Seq2SeqLMOutput(loss=loss, logits=logits, encoder_last_hidden_state=source.unpack(memory))
