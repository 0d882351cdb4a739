"""`--optimizer muon`: its flags and its name in fairseq's registry. `FusedOptimizer` makes the updates."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer
from omegaconf import II

from lsaccel.errors import UserError
from lsaccel.optim.rules.muon import ITERATIONS, Muon
from lsaccel.optim.rules.newton_schulz import fitted_quintics


@dataclass  # OmegaConf reads these annotations as types, so they must not be postponed
class MuonConfig(FairseqDataclass):
    muon_momentum: float = field(default=0.95, metadata={"help": "Nesterov momentum of the layers' matrices"})
    muon_iterations: int = field(default=ITERATIONS, metadata={"help": "Newton-Schulz iterations for each update"})
    adam_betas: Any = field(default="(0.9, 0.98)", metadata={"help": "betas for embeddings and vectors"})
    adam_eps: float = field(default=1e-8, metadata={"help": "epsilon for embeddings and vectors"})
    weight_decay: float = field(default=0.0, metadata={"help": "weight decay"})
    lr: Any = II("optimization.lr")


class LSMuon(FairseqOptimizer):
    """Holds the settings, for the schedulers and for checkpoints."""

    stock_class_name = "Muon"  # what checkpoints call it, since stock has none

    def __init__(self, cfg: MuonConfig, params: Iterable[torch.Tensor]) -> None:
        super().__init__(cfg)
        if not 0 <= cfg.muon_momentum < 1:
            raise UserError(f"--muon-momentum must be at least 0 and below 1, not {cfg.muon_momentum}.")
        if cfg.muon_iterations < 1:
            raise UserError(f"--muon-iterations must be at least 1, not {cfg.muon_iterations}.")
        self._optimizer = torch.optim.Optimizer(params, self.optimizer_config)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        cfg = self.cfg
        betas = ast.literal_eval(cfg.adam_betas) if isinstance(cfg.adam_betas, str) else cfg.adam_betas
        adam = {"betas": tuple(betas), "eps": cfg.adam_eps, "weight_decay": cfg.weight_decay}
        return {"lr": cfg.lr[0], "momentum": cfg.muon_momentum, **adam}

    def rule(self, parts: int) -> Muon:
        return Muon(fitted_quintics(self.cfg.muon_iterations), parts=parts)

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError("Muon cannot be a part of another optimizer. Use --optimizer muon, which has Adam in it.")
