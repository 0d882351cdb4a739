"""The engine's objects for one model, and the checks that decide at each call whether they may stand in for it."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from lsaccel.engine.backend import draw_seed
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.snapshot import Snapshot, snapshot, transient
from lsaccel.engine.decoding import IncrementalDecoder, Search
from lsaccel.engine.run.layer_graphs import LayerGraphs
from lsaccel.engine.run.stage import Stage, TrainingStep
from lsaccel.hf_ext import obstacles
from lsaccel.hf_ext.families import family_of
from lsaccel.hf_ext.families.family import Family
from lsaccel.hf_ext.inputs import IGNORED, draw_kept_layers, pack_batch, read_batch, read_source
from lsaccel.hf_ext.obstacles import HookTable
from lsaccel.hf_ext.wrapping import base_of
from lsaccel.ops.cross_entropy import Smoothing

_TRAINING = operator.attrgetter("training")


class _Findings(NamedTuple):
    """What holds for as long as the model's snapshot does."""

    obstacle: str | None
    stack_obstacles: dict[torch.nn.Module, str]
    head_obstacle: str | None
    inner_hooks: list[HookTable]  # the tables of everything inside the stacks
    outer_hooks: list[HookTable]  # those of the stacks themselves, and of what lies around them in the model
    own_hooks: list[HookTable]
    modules: list[list[torch.nn.Module]]  # of each stack


class Runner:
    """Each method raises `Obstacle`, before it has changed anything, if stock's code must take the call."""

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.model, self.family = model, family
        self.describe = functools.partial(family.describe, model)
        self._stages: dict[torch.nn.Module, Stage | LayerGraphs] = {}
        self._steps: dict[Smoothing, TrainingStep] = {}
        self._was_sharded = False
        self._search: Search | None = None
        self._stepper: IncrementalDecoder | None = None
        self.generating = threading.RLock()  # so that no thread takes the stacks' methods back during another's search
        self.warn_once = obstacles.obstacle_log().warn
        self.is_rehearsed = self.ranks_have_agreed = False
        self.has_dropout = True  # as of the latest check. Without it no seed is drawn, as in stock
        self.failure: str | None = None  # of the rehearsal

    def warn_of_stock_stacks(self, blocked: Mapping[torch.nn.Module, str] | None = None) -> None:
        for stack, reason in (blocked or obstacles.stack_obstacles(self.model, self.family)).items():
            side = "decoder" if stack is self.family.decoder(self.model) else "encoder"
            self.warn_once(f"the {side} and the loss", reason)

    def check_stacks(self, only: torch.nn.Module | None = None) -> Snapshot:
        current = snapshot(self.model)
        findings = self._findings(current)
        if reason := self.failure or findings.obstacle:
            raise Obstacle(reason)
        for stack, reason in findings.stack_obstacles.items():
            if only is None or only is stack:
                self.warn_of_stock_stacks(findings.stack_obstacles)
                raise Obstacle(reason)
        self.has_dropout = current.cached(_has_dropout)
        _refuse_hooks(findings.inner_hooks)
        if any(len(set(map(_TRAINING, modules))) > 1 for modules in findings.modules):
            raise Obstacle("some of its layers are in training mode and some are not")
        return current

    def check_whole_model(self) -> Snapshot:
        """For work that goes from token ids to the logits without calling any module."""
        current = self.check_forward()
        if current.is_sharded:
            raise Obstacle("its weights are sharded")
        _refuse_hooks(self._findings(current).own_hooks)
        return current

    def check_forward(self) -> Snapshot:
        """For work that stands in for the model's `forward`, around which its own hooks run."""
        current = self.check_stacks()
        findings = self._findings(current)
        if findings.head_obstacle is not None:
            raise Obstacle(findings.head_obstacle)
        _refuse_hooks(findings.outer_hooks)
        if any(modules[0].training != self.model.training for modules in findings.modules):
            raise Obstacle("only one of its encoder and decoder is in training mode")
        return current

    def fused_stacks(self) -> list[PreTrainedModel]:
        """Those whose code and modules the engine can stand in for."""
        findings = self._findings(snapshot(self.model))
        stacks = () if findings.obstacle else self.family.stacks(self.model)
        return [stack for stack in stacks if stack not in findings.stack_obstacles]

    def has_stock_head(self) -> bool:
        return self._findings(snapshot(self.model)).head_obstacle is None

    def _findings(self, current: Snapshot) -> _Findings:
        # `set_attn_implementation` changes only the configuration, which no snapshot sees.
        return current.cached(_examine, self.family, obstacles.attention_implementation(self.model))

    def stage(self, stack: PreTrainedModel) -> Stage | LayerGraphs:
        """A sharded model never has a whole stack's weights at hand, so its graphs are those of single layers."""
        current = self.check_stacks(stack)
        if current.is_sharded != self._was_sharded:  # the graphs so far would keep the whole weights alive
            self.free_graphs()
            self._was_sharded = current.is_sharded
        if stack not in self._stages:
            name = "source" if stack is self.family.encoder(self.model) else "target"
            describe = functools.partial(self.family.describe_stack, stack)
            self._stages[stack] = LayerGraphs(name) if current.is_sharded else Stage(name, describe)
        self._stages[stack].follow(current)
        return self._stages[stack]

    def _step(self, label_smoothing: float) -> TrainingStep:
        smoothing = Smoothing.over_all(label_smoothing, self.family.vocabulary(self.model))
        if smoothing not in self._steps:
            self._steps = {smoothing: TrainingStep(self.model, self.describe, smoothing)}
        return self._steps[smoothing]

    def summed_loss(
        self, inputs: Mapping[str, object], label_smoothing: float, on_gradients_ready: Callable[[int], None] | None
    ) -> tuple[torch.Tensor, int]:
        """Also returns the number of labels."""
        model, family = self.model, self.family
        batch = read_batch(model, family, inputs)
        current, step = self.check_whole_model(), self._step(label_smoothing)
        step.follow(current)
        step.on_gradients_ready = on_gradients_ready
        packed = pack_batch(model, family, read_source(model, family, family.augment(model, inputs)), batch)
        kept = draw_kept_layers(family, family.encoder(model)), draw_kept_layers(family, family.decoder(model))
        drops = self.model.training and self.has_dropout
        seed = _draw_seed(model.device) if drops else 0
        return step(packed, kept, seed)[0], int((batch.labels != IGNORED).sum())

    def free_graphs(self) -> None:
        """Gives back the memory of the graphs, which are captured again when they are next needed."""
        for step in self._steps.values():
            step.reset()
        self._stages, self._steps, self._search, self._stepper = {}, {}, None, None

    def search(self) -> Search:
        self._search = self._search or Search([self.describe])
        return self._search

    def stepper(self) -> IncrementalDecoder:
        describe = functools.partial(self.family.describe_stack, self.family.decoder(self.model))
        self._stepper = self._stepper or IncrementalDecoder(describe)
        return self._stepper

    def make_way(self) -> None:
        """Gives up the memory of decoding, unless the device has plenty left for training."""
        for decoding in (self._search, self._stepper):
            if decoding is not None:
                decoding.make_way()


def runner_for(model: PreTrainedModel) -> Runner:
    """A copy or a pickle of the model gets a runner of its own. That of peft's model is that of the one inside it."""
    model = base_of(model)
    holder = transient(model, "_lsaccel_runner")
    if holder.value is None or holder.value.model is not model:
        family = family_of(model)
        assert family is not None
        holder.value = Runner(model, family)
    return holder.value


def _examine(model: PreTrainedModel, family: Family, _attention: str) -> _Findings:
    stacks = family.stacks(model)
    modules = [list(obstacles.described_modules(model, family, stack).values()) for stack in stacks]
    obstacle = obstacles.model_obstacle(model)
    blocked = {} if obstacle else obstacles.stack_obstacles(model, family)
    modules = [members for members in modules if members[0] not in blocked]
    return _Findings(
        obstacle,
        blocked,
        obstacles.head_obstacle(model, family),
        obstacles.hook_tables([module for members in modules for module in members[1:]]),
        obstacles.hook_tables([*family.wrappers(model), *family.head(model).modules(), *stacks]),
        obstacles.hook_tables([model]),
        modules,
    )


def _has_dropout(model: PreTrainedModel) -> bool:
    rates = (vars(module).get(name) for module in model.modules() for name in ("p", "dropout", "activation_dropout"))
    return any(rates)


def _draw_seed(device: torch.device) -> int:
    """From the generator that stock's dropout uses. The CPU's then gives stock's order of data and LayerDrop."""
    if device.type != "cuda":
        return int(draw_seed(device))
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # the least that it can advance
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return hash((generator.initial_seed(), offset, rank))


def _refuse_hooks(tables: list[HookTable]) -> None:
    if any(tables) and (name := obstacles.first_hook(tables)) is not None:
        raise Obstacle(f"it has the hook {name}")
