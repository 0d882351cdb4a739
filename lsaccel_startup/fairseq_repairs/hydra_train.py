"""fairseq-hydra-train: its error printer, and models that are configured by argparse."""

from __future__ import annotations

import argparse
import functools
import logging
import os
import traceback
import zipfile
from typing import Any

from lsaccel_startup.fairseq_repairs.checkpoints import load_safely

logger = logging.getLogger("lsaccel.repairs")

_APPLIED = "architecture_applied"  # in the configuration, and so in checkpoints


def repair() -> None:
    _apply_architectures()
    _default_base_layers()
    _print_errors()


def _apply_architectures() -> None:
    """An architecture's function sets only the sizes that are absent, and in Hydra's configurations none ever is."""
    from fairseq.dataclass import initialize
    from omegaconf import DictConfig, open_dict

    stock_add_defaults = initialize.add_defaults

    @functools.wraps(stock_add_defaults)
    def add_defaults(cfg: Any) -> None:
        with open_dict(cfg):
            if isinstance(cfg.model, DictConfig) and _APPLIED not in cfg:
                _apply_architecture(cfg)
        stock_add_defaults(cfg)

    initialize.add_defaults = add_defaults


def _apply_architecture(cfg: Any) -> None:
    from fairseq import models
    from omegaconf import OmegaConf

    name = cfg.model.get("_name")
    if name not in models.ARCH_CONFIG_REGISTRY or name in models.MODEL_DATACLASS_REGISTRY:
        return
    cfg[_APPLIED] = not _continues_run_without_sizes(cfg.checkpoint, name)
    if not cfg[_APPLIED]:
        logger.warning("the checkpoint's model was built without %s's own sizes, so this one is too", name)
        return
    written: Any = OmegaConf.to_container(cfg.model)
    given = {key: value for key, value in written.items() if value is not None}
    args = argparse.Namespace(**given)
    models.ARCH_CONFIG_REGISTRY[name](args)
    config_class = models.MODEL_DATACLASS_REGISTRY.get(models.ARCH_MODEL_NAME_REGISTRY[name])
    for key in sorted(vars(args).keys() - given.keys()):
        value = getattr(args, key)
        if config_class is None:
            cfg.model[key] = value
        elif (field := config_class.__dataclass_fields__.get(key)) is not None:
            cfg.model[key] = int(value) if type(value) is bool and type(field.default) is int else value


def _continues_run_without_sizes(options: Any, name: str) -> bool:
    paths = [options.restore_file.replace(".pt", f"{options.checkpoint_suffix}.pt")]
    if options.restore_file == "checkpoint_last.pt":
        paths = [os.path.join(options.save_dir, paths[0]), options.get("continue_once"), options.finetune_from_model]
    path = next(filter(os.path.isfile, filter(None, paths)), None)
    saved = {} if path is None else load_safely(path, mmap=zipfile.is_zipfile(path)).get("cfg") or {}
    model = saved.get("model")
    is_alike = isinstance(model, dict) and str(model.get("_name")).removeprefix("ls_") == name.removeprefix("ls_")
    return is_alike and not saved.get(_APPLIED)


def _default_base_layers() -> None:
    """A model without a config class reads every missing key as None, and the trainer tests ``base_layers > 0``."""
    from fairseq.trainer import Trainer

    stock_init = Trainer.__init__

    @functools.wraps(stock_init)
    def init(trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(getattr(cfg, "model", None), "base_layers", 0) is None:
            cfg.model.base_layers = 0
        stock_init(trainer, cfg, *args, **kwargs)

    Trainer.__init__ = init


def _print_errors() -> None:
    """hydra 1.0 passes ``etype=`` and a fake traceback, both of which crash current Python and hide the real error."""
    from hydra._internal import utils

    def print_exception(etype: Any, value: BaseException, tb: Any) -> None:
        traceback.print_exception(value)

    if hasattr(utils, "print_exception"):
        vars(utils)["print_exception"] = print_exception
