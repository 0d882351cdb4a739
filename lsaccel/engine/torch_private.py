"""Every private name of PyTorch's that lsaccel relies on, so that a new release of torch is checked in one place."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules import module as _module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_map_only", "tree_unflatten"]

_VERSION = operator.attrgetter("_version")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Classes from these packages are put in the place of a built module's own.
WRAPPING_PACKAGES = ("torch.distributed.", "torch._dynamo.")

foreach_copy = torch._foreach_copy_
foreach_add = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_zero = torch._foreach_zero_
scaled_mm = torch._scaled_mm
copy_on_write = torch._lazy_clone  # a clone that shares its memory until one of the two is written to
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
address = torch._C._data_address  # type: ignore[attr-defined]  # unlike `data_ptr`, it does not count as a write
storage_users = torch._C._storage_Use_Count
builtin_kl_div = torch._C._VariableFunctions.kl_div  # PyTorch's own, even if `torch.kl_div` was replaced
assert_on_device = torch._assert_async
without_compiling = torch._disable_dynamo  # `torch.compiler.disable`, without importing the compiler at once


def raw_stream(device_index: int) -> int:
    """The current stream's handle, without the microseconds that a `Stream` object costs."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def accumulates_every_leaf() -> bool:
    """In a backward pass: False under `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def storage_handle(tensor: torch.Tensor) -> int:
    """What `storage_users` takes."""
    return tensor.untyped_storage()._cdata


def in_function_transform() -> bool:
    """Inside `vmap` and its kin, or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def version(tensor: torch.Tensor) -> int:
    """Counts the changes that were made to a tensor in place."""
    return tensor._version


def function_of(node: object) -> type | None:
    """The `torch.autograd.Function` behind a node of autograd's graph, or None for one of torch's own."""
    return getattr(node, "_forward_cls", None)


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(_VERSION, tensors))


def local_shards(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """Each DTensor's `to_local`, without its microseconds. Other tensors stay as they are."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def children(module: torch.nn.Module) -> Mapping[str, Any]:
    """The module's own table, which goes on showing its changes. The same holds for the tables below."""
    return module._modules


def checkpointed(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside PyTorch's `CheckpointWrapper`, or None if this is another module."""
    return module._modules.get("_checkpoint_wrapped_module") if "checkpoint_fn" in vars(module) else None


def members(module: torch.nn.Module) -> list[Mapping[str, Any]]:
    """The tables of a module's children, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def tensors_in(tables: Iterable[Mapping[str, Any]]) -> list[torch.Tensor]:
    """What tables of parameters hold now, without the walk through the modules that `parameters()` takes."""
    return [tensor for table in filter(None, tables) for tensor in table.values() if tensor is not None]


def module_hooks(module: torch.nn.Module) -> list[Mapping[int, Any]]:
    return [getattr(module, name) for name in _HOOKS]


def global_module_hooks() -> list[Mapping[int, Any]]:
    return [getattr(_module, f"_global{name}") for name in _HOOKS]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Mapping[int, Any]]:
    """Its own, and those of all optimizers."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def gradient_hooks(parameter: torch.Tensor) -> list[Any]:
    """PyTorch makes these tables only for the first hook, so this adds one of each kind and removes it."""
    if not parameter.is_floating_point():
        return []
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    parameter.register_hook(lambda gradient: None).remove()
    parameter.register_post_accumulate_grad_hook(lambda tensor: None).remove()
    parameter.requires_grad_(trainable)
    return [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]


def active_data_parallel_group() -> Any:
    """The process group of the DistributedDataParallel whose forward pass is running, or None."""
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if wrapper is None else wrapper.process_group


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Reading the older switches raises once anyone has used those that came with torch 2.9."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        owners, name, exact = (matmul, cudnn.conv), "fp32_precision", "ieee"
    else:
        owners, name, exact = (matmul, cudnn), "allow_tf32", False  # type: ignore[assignment]
    before = [getattr(owner, name) for owner in owners]
    for owner in owners:
        setattr(owner, name, exact)
    try:
        yield
    finally:
        for owner, value in zip(owners, before, strict=True):
            setattr(owner, name, value)
