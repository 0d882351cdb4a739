"""Checkpoints load without running code, on every torch version, and a save that is cut short destroys nothing."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import functools
import importlib
import io
import os
import pickle
import re
import tarfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lsaccel_startup import durable
from lsaccel_startup.fairseq_repairs.patching import overlay

_TRUST_VARIABLE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"  # torch's own switch
_REFUSED_NAME = re.compile(r"(?:GLOBAL |but got <class ')(\w+(?:\.\w+)+)")


def repair() -> None:
    from fairseq import checkpoint_utils

    torch.serialization.add_safe_globals(_plain_data_types())
    checkpoint_utils.torch = overlay(torch, load=load_safely)
    _broadcast_any_object()
    _copy_atomically()
    _write_atomically_in_background()


def load_safely(file: Any, map_location: Any = "cpu", **options: Any) -> Any:
    """``torch.load`` for a path or an open file, limited to plain data. An error names the file and the cause."""
    path = os.fspath(file) if isinstance(file, str | os.PathLike) else str(getattr(file, "name", "the checkpoint"))
    if _is_tar_archive(path):  # torch before 2.6 reads these in an ancient format that gets round weights_only
        raise _refusal(path, "it is a tar archive. Unpack it, and name the .pt file inside.")
    options["weights_only"] = os.environ.get(_TRUST_VARIABLE, "").lower() not in ("1", "y", "yes", "true")
    # Resuming with transformers' trainer takes NumPy's types off torch's list again.
    torch.serialization.add_safe_globals(_plain_data_types())
    try:
        return torch.load(file, map_location=map_location, **options)
    except (FileNotFoundError, IsADirectoryError, PermissionError, MemoryError):
        raise
    except Exception as error:  # torch's readers raise many types on damaged bytes
        if "allocate memory" in str(error):
            raise
        raise _refusal(path, _cause(error, path)) from None


def _is_tar_archive(path: str) -> bool:
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except (tarfile.TarError, OSError, EOFError):
        return False


def _refusal(path: str, cause: str) -> Exception:
    from lsaccel.errors import UserError  # only now: a plain fairseq run never imports lsaccel

    return UserError(f"Cannot load {path}: {cause}")


def _is_pickle(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(1) == pickle.PROTO
    return False


def _cause(error: Exception, path: str) -> str:
    text = str(error)
    refused = _REFUSED_NAME.search(text) if isinstance(error, pickle.UnpicklingError) else None
    remedy = f"If you trust the file, set {_TRUST_VARIABLE}=1."
    if "not in the zipfile format" in text:  # torch 2.16 says this of every file that is not a zip archive
        if _is_pickle(path):
            return f"this torch cannot check the format used before torch 1.6, so loading it could run code. {remedy}"
        text = "it is neither a zip archive nor a pickle"
    if refused:
        return f"its pickle uses {refused[1]}, so loading it could run code. {remedy}"
    _, found, detail = text.partition("WeightsUnpickler error:")
    detail = (detail if found else text).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
    return f"the file is truncated or damaged, or is not a checkpoint ({detail}). Use another copy or an earlier one."


@functools.cache
def _plain_data_types() -> list[Any]:
    """What fairseq stores beside tensors. Building any of these runs nothing that the file chooses."""
    from fairseq.data import Dictionary
    from fairseq.logging import meters

    multiarray = importlib.import_module("numpy._core.multiarray" if np.__version__ >= "2" else "numpy.core.multiarray")
    allowed: list[Any] = [argparse.Namespace, Dictionary, codecs.encode, bytes, set, np.ndarray, np.dtype]
    # --eval-bleu stores NumPy numbers, which NumPy 1 and 2 pickle under different names. Object arrays stay out.
    allowed += {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed += [_known_as(module, name, getattr(multiarray, name)) for name in ("_reconstruct", "scalar")]
    # Releases before 0.10 pickled their meters, from a module that has since moved.
    for meter in (meters.AverageMeter, meters.TimeMeter, meters.StopwatchMeter):
        allowed += [meter, type(meter.__name__, (meter,), {"__module__": "fairseq.meters"})]
    return allowed


def _known_as(module: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def alias(*args: Any) -> Any:
        return function(*args)

    alias.__module__, alias.__name__, alias.__qualname__ = module, name, name
    return alias


def _broadcast_any_object() -> None:
    """On resuming, rank 0 sends the others a live config object, which ``torch.load`` now refuses.

    The sender is the job's own process, and it has already read the file safely.
    """
    from fairseq.distributed import utils

    stock_broadcast = utils._broadcast_object_slow

    def broadcast(obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
        if utils.use_xla():
            return stock_broadcast(obj, src_rank, group, dist_device)
        box = [obj]
        dist.broadcast_object_list(box, src=src_rank, group=group, device=dist_device)
        return box[0]

    utils._broadcast_object_slow = broadcast


def _copy_atomically() -> None:
    """fairseq renames its first file into place unflushed, and copies it over checkpoint_last.pt and the rest."""
    from fairseq.file_io import PathManager

    stock_copy = PathManager.copy

    @functools.wraps(stock_copy)
    def copy(src_path: str, dst_path: str, overwrite: bool = False) -> Any:
        if not (overwrite and PathManager.supports_rename(os.fspath(dst_path))):
            return stock_copy(src_path, dst_path, overwrite)
        partial = f"{dst_path}.tmp"
        try:
            copied = stock_copy(src_path, partial, True)
            if copied:
                durable.replace(partial, dst_path)
            return copied and dst_path
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)

    PathManager.copy, PathManager.rename = staticmethod(copy), staticmethod(durable.replace)


def _write_atomically_in_background() -> None:
    """With --write-checkpoints-asynchronously, fairseq empties the file first and fills it later."""
    from fairseq import checkpoint_utils
    from fairseq.file_io import PathManager

    stock_save, stock_close = checkpoint_utils.torch_persistent_save, PathManager.async_close
    pending: list[Future[None]] = []

    def finish() -> None:
        while pending:
            pending.pop().result()  # raises if the write failed

    @functools.wraps(stock_save)
    def save(obj: Any, filename: str, async_write: bool = False) -> None:
        if not (async_write and PathManager.supports_rename(os.fspath(filename))):
            return stock_save(obj, filename, async_write)
        finish()
        snapshot = io.BytesIO()  # training goes on changing the tensors
        torch.save(obj, snapshot)
        writer = ThreadPoolExecutor(1)
        pending.append(writer.submit(_write_and_rename, snapshot, filename))
        writer.shutdown(wait=False)

    def async_close() -> bool:
        finish()
        return stock_close()

    checkpoint_utils.torch_persistent_save, PathManager.async_close = save, staticmethod(async_close)


def _write_and_rename(content: io.BytesIO, path: str) -> None:
    with open(f"{path}.tmp", "wb") as file:
        file.write(content.getbuffer())
    durable.replace(f"{path}.tmp", path)
