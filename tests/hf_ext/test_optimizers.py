"""Adafactor and Muon in lsaccel's trainer, against transformers' own trainer."""

import warnings

import pytest
import torch
import transformers
from transformers.optimization import Adafactor, AdafactorSchedule

from lsaccel import hf_ext
from lsaccel.optim import FusedAdafactor, FusedMuon
from tests.hf_ext.models import build
from tests.hf_ext.runs import assert_same_run, logged, make_trainer

TRAINERS = (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer)


def test_either_trainer_resumes_the_others_adafactor(tmp_path):
    settings, whole = {"optim": "adafactor", "save_strategy": "steps", "save_steps": 7}, []
    for index, kind in enumerate(TRAINERS):
        whole.append(make_trainer(kind, build("t5"), tmp_path / str(index), **settings))
        whole[-1].train()
    assert_same_run(*whole)
    assert isinstance(whole[0].optimizer.optimizer, FusedAdafactor)
    for index, kind in enumerate(reversed(TRAINERS)):
        resumed = make_trainer(kind, build("t5"), tmp_path / "resumed", optim="adafactor")
        resumed.train(resume_from_checkpoint=str(tmp_path / str(index) / "checkpoint-7"))
        torch.testing.assert_close(resumed.model.state_dict(), whole[1].model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("relative", [False, True])
def test_an_adafactor_that_is_passed_in_is_fused_in_place(tmp_path, relative):
    trainers, optimizers = [], []
    for kind in TRAINERS:
        model = build("t5")
        optimizer = Adafactor(model.parameters(), None if relative else 0.01, relative_step=relative)
        schedule = (
            AdafactorSchedule(optimizer) if relative else transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)
        )
        trainers.append(make_trainer(kind, model, tmp_path, extras={"optimizers": (optimizer, schedule)}))
        optimizers.append(optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*optimizer.step")
            trainers[-1].train()
    assert_same_run(*trainers)
    assert isinstance(optimizers[0], FusedAdafactor) and isinstance(optimizers[0], Adafactor)
    assert [entry["step"] for entry in optimizers[0].state.values()] == [10] * len(optimizers[1].state)


def test_muon_gives_the_same_run_in_both_trainers_and_resumes_exactly(tmp_path):
    def trained(kind, checkpoint=None):
        model = build("t5")
        extras = {"optimizers": (FusedMuon(model, 3e-3, eps=1e-4), None)}
        trainer = make_trainer(
            kind, model, tmp_path / kind.__module__, extras=extras, save_strategy="steps", save_steps=7
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    own, stock = map(trained, TRAINERS)
    assert_same_run(own, stock)
    state = own.optimizer.state
    taken = {name for name, p in own.model.named_parameters() if "momentum_buffer" in state[p]}
    assert taken == {n for n, p in own.model.named_parameters() if p.dim() == 2 and ".block." in n and "bias" not in n}
    resumed = trained(TRAINERS[0], f"{own.args.output_dir}/checkpoint-7")
    assert logged(resumed, "loss")[7:] == logged(own, "loss")[7:]
    torch.testing.assert_close(resumed.model.state_dict(), own.model.state_dict(), rtol=0, atol=0)
