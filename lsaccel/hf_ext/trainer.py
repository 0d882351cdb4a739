"""Transformers' trainers, with the engine's step, optimizer and gradient reduction in their own loop."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType, convert_outputs_to_fp32
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LabelSmoother

from lsaccel.engine.batch.host_copies import send
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.provenance import change_in, change_in_members
from lsaccel.engine.checks.snapshot import is_sharded
from lsaccel.engine.params.delivery import loss_is_private
from lsaccel.engine.params.flat import flatten_by_type, weights_of
from lsaccel.engine.run.fp8 import enabled as fp8_enabled
from lsaccel.errors import UserError
from lsaccel.hf_ext.converting import is_converted, lend_search, lent_forward
from lsaccel.hf_ext.fsmt import mend_batch
from lsaccel.hf_ext.inputs import IGNORED
from lsaccel.hf_ext.loading import keep_batches_on_host
from lsaccel.hf_ext.obstacles import model_obstacle, obstacle_log
from lsaccel.hf_ext.optimizer import fuse_optimizer
from lsaccel.hf_ext.rehearsing import rehearse
from lsaccel.hf_ext.runner import Runner, runner_for
from lsaccel.hf_ext.sharding import in_whole_parts
from lsaccel.hf_ext.shortcuts import without_searching_for_lomo
from lsaccel.hf_ext.skipping import SkippedUpdates
from lsaccel.hf_ext.stacks import fused_forward
from lsaccel.hf_ext.whole_model import loss_alone
from lsaccel.hf_ext.wrapping import base_of, check_wrappers
from lsaccel.optim.base import BaseOptimizer
from lsaccel.optim.reducer import GradientReducer

logger = logging.getLogger("lsaccel")

Inputs = dict[str, torch.Tensor]

_SHARDING_LAUNCHES = (DistributedType.FSDP, DistributedType.DEEPSPEED)
_KNOWN_LAUNCHES = (DistributedType.NO, DistributedType.MULTI_GPU, DistributedType.MULTI_CPU, *_SHARDING_LAUNCHES)
_BUCKET_MB = 25  # DistributedDataParallel's
_STILL_CALLED = (
    *("compute_loss", "compute_loss_context_manager", "compute_loss_func", "label_smoother"),
    *("_prepare_inputs", "_get_num_items_in_batch"),
)
_SKIPPED = "skipped_updates"
_GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def _signature_with_fp8(stock_class: type) -> inspect.Signature:
    stock = inspect.signature(stock_class.__init__)  # type: ignore[misc]
    fp8 = inspect.Parameter("fp8", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool)
    return stock.replace(parameters=[*stock.parameters.values(), fp8])


class Trainer(transformers.Trainer):
    """Takes the arguments of transformers' `Trainer`, and trains a sequence-to-sequence model faster.

    What the engine cannot run is left to transformers, with one warning that says why.
    `fp8=True` runs large products in FP8, and raises where it cannot.
    """

    optimizer: torch.optim.Optimizer
    _runner: Runner | None = None  # None while everything is stock's
    _reducer: GradientReducer | None = None
    _skipped: SkippedUpdates | None = None
    _loans: contextlib.ExitStack | None = None  # of the training or evaluation that is under way
    _sharded = False  # FSDP or DeepSpeed then owns the parameters and their gradients, and must see each call
    _fuses_after_sharding = False
    _layer_parameters = 0

    def __init__(self, *args: object, fp8: bool = False, **kwargs: object) -> None:
        self._fp8, self._obstacles = fp8, obstacle_log()
        super().__init__(*args, **kwargs)
        if self.accelerator.is_fsdp2:
            self.accelerator._prepare_fsdp2 = functools.partial(in_whole_parts, self.accelerator._prepare_fsdp2)
        self._examine_model()

    __init__.__signature__ = _signature_with_fp8(transformers.Trainer)  # type: ignore[attr-defined]

    # Setting up

    def _examine_model(self) -> None:
        reason = self._launch_obstacle() or model_obstacle(self.model) or runner_for(self.model).failure
        if reason is not None and self._fp8:
            raise UserError(f"fp8=True needs the fused model, which cannot run here: {reason}.")
        self._sharded = self.accelerator.distributed_type in _SHARDING_LAUNCHES or is_sharded(self.model)
        self._runner = None if reason else runner_for(self.model)
        if self._runner is not None:
            self._runner.warn_of_stock_stacks()
            lend_search(self._runner.model)
        elif reason is not None:
            self._obstacles.warn("training", reason)

    @contextlib.contextmanager
    def _using_model(self) -> Iterator[None]:
        """Whatever the outermost use lends to the model is taken back when that use ends, by an error too."""
        if self._loans is not None:
            yield
            return
        self._examine_model()  # `model_init` or the user may have put another in its place
        with contextlib.ExitStack() as self._loans:
            self._loans.callback(setattr, self, "_loans", None)
            yield

    def _lend_forward(self) -> None:
        """It must come after Accelerate's `prepare`, which would keep hold of the lent method."""
        if self._runner is not None and self._loans is not None and not is_converted(self._runner.model):
            self._loans.enter_context(lent_forward(self.model, self._with_mixed_precision))

    def _with_mixed_precision(self, forward: Callable[..., object]) -> Callable[..., object]:
        is_wrapped = "_original_forward" in vars(base_of(self.model))
        return convert_outputs_to_fp32(self.accelerator.autocast()(forward)) if is_wrapped else forward

    def _launch_obstacle(self) -> str | None:
        state = self.accelerator.state
        if self.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3:
            return "it runs under DeepSpeed's ZeRO-3; FSDP2 shards the weights too, and is fused"
        if self.is_fsdp_xla_enabled or (self.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2):
            return 'it runs under the first FSDP; set "version": 2 in fsdp_config'
        if self.args.n_gpu > 1:
            return "one process has several GPUs (DataParallel); use torchrun, or set CUDA_VISIBLE_DEVICES to one"
        split = getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
        if (
            split
            or self.args.device.type not in ("cuda", "cpu")
            or self.accelerator.distributed_type not in _KNOWN_LAUNCHES
        ):
            return "only data parallelism on CUDA GPUs and CPUs is fused"
        if self.accelerator.mixed_precision == "fp8":
            return "Accelerate's FP8 replaces the model's layers"
        return None

    def _inner_training_loop(self, *args: object, **kwargs: object) -> object:
        with self._using_model():
            return super()._inner_training_loop(*args, **kwargs)

    def _prepare_for_training(self, *args: object, **kwargs: object) -> object:
        if self._runner is not None:
            ranks = torch.distributed.group.WORLD if self.args.world_size > 1 else None
            with self.accelerator.autocast():
                rehearse(self._runner, fused_forward, self.args.device, ranks)
            if self._runner.failure is not None:
                self._examine_model()
        if self._runner is None or self._loans is None:
            return super()._prepare_for_training(*args, **kwargs)
        self._loans.callback(self._runner.free_graphs)
        self._loans.enter_context(without_searching_for_lomo())
        self._layer_parameters = self.model.num_parameters(exclude_embeddings=True)
        if not self._sharded:
            # This comes before the optimizer, which would otherwise move the parameters first.
            flatten_by_type(self._runner.model, recount=True)
            if self.args.world_size > 1 and not self._overrides("training_step"):
                self._loans.enter_context(self._ranks_joined())
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._lend_forward()
        resumed = (entry.get(_SKIPPED, 0) for entry in self.state.log_history)
        self._skipped = SkippedUpdates(self.accelerator.scaler is not None, max(resumed, default=0))
        self._loans.callback(setattr, self, "_skipped", None)
        logger.info(
            "lsaccel trains this %s on fused kernels, with the optimizer %s.",
            type(self._runner.model).__name__,
            "fused too" if self._fused_optimizer() else "as it is",
        )
        return prepared

    @contextlib.contextmanager
    def _ranks_joined(self) -> Iterator[None]:
        """Does the work of DistributedDataParallel, without its copy of every gradient.

        Only stock's `training_step` allows it. Another may run a backward pass of its own, and then read `.grad`.
        """
        # Accelerate does not wrap a model that it has already prepared.
        model = self.model
        self.model_wrapped = self.accelerator.prepare_model(model, evaluation_mode=True)
        for tensor in (*weights_of(base_of(model)), *model.buffers()):
            torch.distributed.broadcast(tensor, 0)
        bucket_bytes = (self.args.ddp_bucket_cap_mb or _BUCKET_MB) << 20
        self._reducer = GradientReducer(base_of(model), None, bucket_bytes, find_unused=self._leaves_some_unused())
        try:
            yield
        finally:
            self._reducer = None
            for each in (model, self.model_wrapped):  # the next trainer may need to wrap it
                each.__dict__.pop("_is_accelerate_prepared", None)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        creating = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._runner is not None and not self._sharded:
            self.optimizer = fuse_optimizer(optimizer, creating)
        self._fuses_after_sharding = creating and self._runner is not None and self._sharded
        return self.optimizer

    def create_scheduler(self, *args: object, **kwargs: object) -> object:
        """By now Accelerate has given the optimizer FSDP's shards. DeepSpeed keeps the optimizer that it was given."""
        prepared: Any = self.optimizer
        if self._fuses_after_sharding and type(prepared) is AcceleratedOptimizer and self.lr_scheduler is None:
            self._fuses_after_sharding = False
            prepared.optimizer = fuse_optimizer(prepared.optimizer, created=True)
        return super().create_scheduler(*args, **kwargs)

    # Batches stay on the host until they are needed, and go to the GPU without waiting for it.

    def _get_dataloader(self, *args: object, **kwargs: object) -> DataLoader:
        loader = super()._get_dataloader(*args, **kwargs)
        if self._runner is not None and kwargs.get("is_training") and isinstance(loader, DataLoaderShard):
            keep_batches_on_host(loader)
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device) -> object:
        return super().get_batch_samples(map(self._prepare_input, epoch_iterator), num_batches, device)

    def _prepare_input(self, data: object) -> object:
        if self._runner is not None and isinstance(data, torch.Tensor) and data.is_cpu:
            data = send(data, self.args.device)
            if not (self.is_deepspeed_enabled or self._was_changed("_prepare_input")):  # DeepSpeed's is also cast
                return data
        return super()._prepare_input(data)

    def _prepare_inputs(self, inputs: Inputs) -> Inputs:
        return mend_batch(self.model, super()._prepare_inputs(inputs))

    # The step

    def training_step(self, model: torch.nn.Module, inputs: Inputs, *args: object, **kwargs: object) -> torch.Tensor:
        with fp8_enabled(self._fp8) as usage, loss_is_private(not self._overrides("compute_loss")):
            loss = super().training_step(model, inputs, *args, **kwargs)
        if self._reducer is not None and self.accelerator.sync_gradients:
            self._reducer.finish()
        if self._fp8 and not usage.passes:
            raise UserError("fp8=True cannot apply, because this step ran none of the fused layers; see the warning.")
        if self._runner is None or self._overrides("training_step") or not self.is_in_train:
            return loss
        if not self.args.logging_nan_inf_filter:
            return loss
        # Stock's loop asks whether the loss is finite, which makes the host wait. Its remedy needs no waiting.
        mean = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
        return torch.where(loss.isfinite(), loss, mean).as_subclass(_FilteredLoss)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, object]:
        if not return_outputs and (loss := self._fused_loss(model, inputs, num_items_in_batch)) is not None:
            return loss
        return super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def evaluation_loop(self, *args: object, **kwargs: object) -> object:
        with self._using_model():
            output = super().evaluation_loop(*args, **kwargs)
        if self._runner is not None and self.is_in_train:
            self._runner.make_way()
        return output

    def prediction_step(
        self, model: torch.nn.Module, inputs: Inputs, prediction_loss_only: bool, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor | None, ...]:
        self._lend_forward()
        if self._runner is None or self._sharded:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        own_code = self._overrides("compute_loss") or self._was_changed("prediction_step")
        if prediction_loss_only and "labels" in inputs and not own_code:
            inputs = self._prepare_inputs(inputs)
            with torch.no_grad(), self.compute_loss_context_manager():
                loss = self._fused_loss(model, inputs, self._get_num_items_in_batch([inputs], self.args.device))
            if loss is not None:
                return loss, None, None
        # Under mixed precision stock's search runs the decoder in 16 bits, since it calls the prepared model.
        with self.accelerator.autocast():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _fused_loss(
        self, model: torch.nn.Module, inputs: Mapping[str, object], items: torch.Tensor | int | None
    ) -> torch.Tensor | None:
        """What stock's `compute_loss` gives, without the logits. None where stock's must run."""
        runner, smoother = self._runner, self.label_smoother
        if runner is None or self.compute_loss_func is not None:
            return None
        try:
            if super().compute_loss.__func__ is not transformers.Trainer.compute_loss:
                raise Obstacle("another of the trainer's base classes has a compute_loss of its own")
            if smoother is not None and (type(smoother) is not LabelSmoother or smoother.ignore_index != IGNORED):
                raise Obstacle("the trainer has a label smoother of its own")
            smoothing = None if smoother is None else change_in_members("transformers", LabelSmoother, ["__call__"])
            if change := self._change_in("compute_loss") or smoothing:
                raise Obstacle(change)
            check_wrappers(self.model, inputs)
            if getattr(model, "_orig_mod", model) is self.model and not self._sharded:
                with self.accelerator.autocast():
                    summed, labels = runner.summed_loss(inputs, _epsilon(smoother), self._early_reduction())
                # These models average over their own batch. Only the smoother divides by the whole update's labels.
                loss = summed / (labels if smoother is None or items is None else items)
            elif self.accelerator.unwrap_model(model, keep_torch_compile=False) is not self.model:
                raise Obstacle("it is given another model than trainer.model; set trainer.model_wrapped too")
            elif "labels" in inputs:
                loss = self._loss_through(model, inputs, items)
            else:
                return None
        except Obstacle as reason:
            runner.warn_once("the loss", reason)
            return None
        if self.args.average_tokens_across_devices and self.model_accepts_loss_kwargs and items is not None:
            loss = loss * self.accelerator.num_processes
        return loss

    def _loss_through(
        self, wrapper: torch.nn.Module, inputs: Mapping[str, Any], items: torch.Tensor | int | None
    ) -> torch.Tensor:
        """A wrapper that reduces or shards must see exactly one call, whether or not the engine can take it."""
        smoother, labels = self.label_smoother, inputs["labels"]
        counted = {"num_items_in_batch": items} if self.model_accepts_loss_kwargs and items is not None else {}
        with loss_alone(_epsilon(smoother)):
            outputs = wrapper(**inputs, **counted)
        loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        if smoother is None:
            return loss
        if len(outputs) > 1:  # stock's model took the call, and gave logits
            return smoother(outputs if isinstance(outputs, dict) else outputs[1:], labels, num_items_in_batch=items)
        return loss if items is None else loss * (labels != IGNORED).sum() / items

    def floating_point_ops(self, inputs: Inputs) -> int:
        if (
            self._runner is None
            or not self.is_in_train
            or self.model.main_input_name not in inputs
            or self._was_changed("floating_point_ops")
        ):
            return super().floating_point_ops(inputs)
        # Stock walks through the whole model for this, at every step.
        return 6 * inputs[self.model.main_input_name].numel() * self._layer_parameters

    # The update

    def _early_reduction(self) -> Callable[[int], None] | None:
        """Reduction may start during a backward pass that is known to be the update's last."""
        if self._reducer is None or not self.accelerator.sync_gradients or self._leaves_some_unused():
            return None
        return self._reducer.ready_up_to

    def _leaves_some_unused(self) -> bool:
        """Whether anything but the whole step may decide which parameters get gradients."""
        assert self._runner is not None
        drops_layers = any(getattr(stack, "layerdrop", 0) for stack in self._runner.family.stacks(self._runner.model))
        custom = self._overrides("compute_loss") or self.compute_loss_func
        stock_stack = len(self._runner.fused_stacks()) < 2
        return bool(drops_layers or custom or stock_stack or self.args.ddp_find_unused_parameters)

    def _clip_grad_norm(self, model: torch.nn.Module) -> torch.Tensor:
        norm = self._clip_in_step(self.args.max_grad_norm)
        return super()._clip_grad_norm(model) if norm is None else norm

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        norm = super()._get_grad_norm(model, self._clip_in_step(torch.inf) if grad_norm is None else grad_norm)
        if self._skipped is not None and (self._fused_optimizer() or self.accelerator.scaler is not None):
            self._skipped.note(torch.as_tensor(norm))
        return norm

    def _clip_in_step(self, max_norm: float) -> torch.Tensor | None:
        """The gradients' coming norm if the optimizer will clip them, and else None."""
        if (optimizer := self._fused_optimizer()) is None:
            return None
        changed = self._was_changed("_clip_grad_norm") or self._was_changed("_get_grad_norm")
        if changed or any(_reads_gradients(callback) for callback in self.callback_handler.callbacks):
            optimizer.clip_next_step(torch.inf, self.args.device)  # it still skips gradients that are not finite
            return None
        return optimizer.clip_next_step(max_norm, self.args.device)

    def _fused_optimizer(self) -> BaseOptimizer | None:
        optimizer = getattr(self.optimizer, "optimizer", None)
        return optimizer if isinstance(optimizer, BaseOptimizer) else None

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if self._skipped is not None and ("loss" in logs or "train_loss" in logs) and (count := self._skipped.read()):
            logs[_SKIPPED] = count
        super().log(logs, *args, **kwargs)

    def _overrides(self, method: str) -> bool:
        """Whether anyone's code but stock's and this class's runs in the method, before ours or after it."""
        first, following = (getattr(getattr(each, method), "__func__", None) for each in (self, super()))
        inherited = first is getattr(Trainer, method) and following is getattr(transformers.Trainer, method)
        return not inherited or self._change_in(method) is not None

    def _change_in(self, method: str) -> str | None:
        """Names an edit or a patch of one of stock's methods, or of what it uses and this class does not."""
        stock = transformers.Seq2SeqTrainer if isinstance(self, transformers.Seq2SeqTrainer) else transformers.Trainer
        return change_in("transformers", self, stock, [method], [name for name in _STILL_CALLED if name != method])

    def _was_changed(self, method: str) -> bool:
        """Whether a method has been changed, so that this class must not skip it. Warns of that once."""
        if (change := self._change_in(method)) is not None and self._runner is not None:
            self._runner.warn_once(f"the trainer's {method}", change)
        return change is not None


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """As `Trainer`, with the arguments of transformers' `Seq2SeqTrainer`."""

    def __init__(self, *args: object, fp8: bool = False, **kwargs: object) -> None:
        super().__init__(*args, fp8=fp8, **kwargs)

    __init__.__signature__ = _signature_with_fp8(transformers.Seq2SeqTrainer)  # type: ignore[attr-defined]


def _epsilon(smoother: LabelSmoother | None) -> float:
    return 0.0 if smoother is None else smoother.epsilon


class _FilteredLoss(torch.Tensor):
    """A loss that is known to be finite, and says so without asking the GPU."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if func in (torch.isnan, torch.isinf):
            return False
        return torch.Tensor.__torch_function__(func, (), args, kwargs)


def _reads_gradients(callback: transformers.TrainerCallback) -> bool:
    """Callbacks around the optimizer's step expect `.grad` to be unscaled and clipped."""
    stock = transformers.TrainerCallback
    return any(getattr(type(callback), event, None) is not getattr(stock, event) for event in _GRADIENT_EVENTS)
