"""Run under torchrun: lsaccel's trainer against stock's, under FSDP2 or DeepSpeed. Prints each case that agrees."""

import functools
import gc
import importlib
import os
import sys
import weakref
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType

from lsaccel import hf_ext
from lsaccel.hf_ext import whole_model
from lsaccel.hf_ext.sharding import in_whole_parts
from tests.hf_ext.models import build, collate_with_decoder_input
from tests.hf_ext.runs import UPDATES, logged, make_trainer

PLACE = {"use_cpu": False} if torch.cuda.is_available() else {"ddp_backend": "gloo"}
SMOOTHED = {"label_smoothing_factor": 0.1, "extras": {"data_collator": collate_with_decoder_input}}
SAVING = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 5}


def fsdp(**settings):
    return {"fsdp": True, "fsdp_config": {"version": 2, **settings}}


def zero(stage):
    automatic = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    return {
        "deepspeed": {
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500},
            **automatic,
        }
    }


ACCUMULATED = SMOOTHED | {"gradient_accumulation_steps": 2}
CASES = {
    "fsdp": {
        "sharded": ("t5", fsdp(state_dict_type="SHARDED_STATE_DICT") | SAVING),
        "full": ("mbart", fsdp(activation_checkpointing=True) | ACCUMULATED | SAVING),
    },
    "deepspeed": {"ZeRO-1": ("bart", zero(1) | ACCUMULATED), "ZeRO-2": ("t5", zero(2) | SAVING)},
}


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP on only for accelerators, although it runs on CPUs too."""
    stock = AcceleratorState.__init__

    @functools.wraps(stock)
    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = init


def leave_collectives_to_gloo():
    """DeepSpeed would first spend a minute compiling its own."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def share_the_card():
    """As on machines with one card each, but over gloo, since NCCL refuses two ranks on one card."""
    os.environ["LOCAL_RANK"] = "0"
    torch.cuda.init()
    torch.distributed.init_process_group("gloo")


def freeing_whole_weights(prepare, *objects):
    """FSDP moves each weight to the card before it shards it, so those that stay alive would fill the card."""
    models = (each for each in objects if isinstance(each, torch.nn.Module))
    whole = [weakref.ref(each) for model in models for each in model.parameters()]
    prepared = prepare(*objects)
    gc.collect()
    assert not any(each() is not None for each in whole)
    return prepared


def run(trainer_class, family, folder, settings, checkpoint=None):
    trainer = make_trainer(trainer_class, build(family, use_cache=False), folder, **PLACE, **settings)
    if "fsdp" in settings and trainer_class is transformers.Seq2SeqTrainer:  # or it could not train at all
        trainer.accelerator._prepare_fsdp2 = functools.partial(in_whole_parts, trainer.accelerator._prepare_fsdp2)
    if "fsdp" in settings:
        trainer.accelerator._prepare_fsdp2 = functools.partial(
            freeing_whole_weights, trainer.accelerator._prepare_fsdp2
        )
    trainer.train(resume_from_checkpoint=checkpoint)
    weights = {name: getattr(each, "full_tensor", each.clone)() for name, each in trainer.model.state_dict().items()}
    return {name: logged(trainer, name) for name in ("loss", "grad_norm", "eval_loss")} | weights


def compare(family, folder, settings):
    """Each trainer then resumes the other's checkpoint, as after a kill."""
    own = run(hf_ext.Seq2SeqTrainer, family, folder / "own", settings)
    stock = run(transformers.Seq2SeqTrainer, family, folder / "stock", settings)
    torch.testing.assert_close(own, stock, rtol=1e-4, atol=1e-4)
    for resumed in resume_both(family, folder, settings) if "save_steps" in settings else ():
        torch.testing.assert_close(resumed, stock, rtol=1e-4, atol=1e-4)


def resume_both(family, folder, settings):
    return [
        run(trainer_class, family, folder / "resumed", settings, str(folder / writer / "checkpoint-4"))
        for trainer_class, writer in ((hf_ext.Seq2SeqTrainer, "stock"), (transformers.Seq2SeqTrainer, "own"))
    ]


def main(engine, folder):
    """In a folder that other ranks have filled, it only resumes."""
    {"fsdp": allow_fsdp_on_cpus, "deepspeed": leave_collectives_to_gloo}[engine]()
    if torch.cuda.is_available() and os.environ["WORLD_SIZE"] != "1":
        share_the_card()
    fused, run_loss, resumes = [], whole_model.run_loss, (folder / "filled").exists()
    whole_model.run_loss = lambda *args: fused.append(1) or run_loss(*args)
    for name, (family, settings) in CASES[engine].items():
        fused.clear()
        if resumes:
            torch.testing.assert_close(*resume_both(family, folder / name, settings), rtol=1e-4, atol=1e-4)
        else:
            compare(family, folder / name, settings)
        assert len(fused) >= UPDATES - 4
        print(f"{name} agrees\n", end="", flush=True)


if __name__ == "__main__":
    gc.freeze()  # or each collection visits all that has been imported
    main(sys.argv[1], Path(sys.argv[2]))
