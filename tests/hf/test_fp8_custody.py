"""The FP8 copies of the weights under the trainer: the same bits as with casts, whatever the user's code edits."""

import contextlib
import functools

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from lsaccel import hf_ext
from lsaccel.engine import layout
from lsaccel.engine.flat import flatten
from lsaccel.engine.fp8_copies import WeightCopies
from tests.hf.models import build, collate, collate_with_decoder_input, sentences
from tests.hf.runs import logged, make_trainer

SIZES = {
    "marian": {"d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 16}
    | {"encoder_layers": 1, "decoder_layers": 1, "dropout": 0.1},
    "flan-t5": {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 1},
}


@pytest.fixture
def new_trainer(graph_device, fp8_products, tmp_path):
    def make(family="marian", precision="bf16", extras=None, **settings):
        settings = {
            precision: True,
            "max_steps": 3,
            "warmup_steps": 0,
            "use_cpu": graph_device.type == "cpu",
        } | settings
        extras = {"fp8": True, "eval_dataset": sentences(2)} | (extras or {})
        return make_trainer(hf_ext.Seq2SeqTrainer, build(family, **SIZES[family]), tmp_path, extras=extras, **settings)

    return make


@pytest.fixture
def compare(monkeypatch):
    """Checks that `run()`, which returns a trainer, gives the same bits without copies.

    Returns, for each pass that read copies, whether it took them over from the pass before.
    """

    def check(run):
        kept, follow = [], WeightCopies.follow

        def note(copies, custody):
            follow(copies, custody)
            kept.append(not copies._copies.stale.all())

        with monkeypatch.context() as patches:
            patches.setattr(layout, "copies_for", lambda *args: None)
            casting = run()
        monkeypatch.setattr(WeightCopies, "follow", note)
        copying = run()
        assert logged(copying, "loss") == logged(casting, "loss")
        torch.testing.assert_close(copying.model.state_dict(), casting.model.state_dict(), rtol=0, atol=0)
        return kept

    return check


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def edit(model):
    """Changes every matrix, but none of their scales."""
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.data[1] = weight.data[1].roll(1)


def editing(model, function=lambda *args, **kwargs: None):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        edit(model)
        return result

    return wrapper


class Edits(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        edit(model)


@pytest.mark.parametrize(("family", "batches"), [("marian", 1), ("flan-t5", 2)])
def test_copies_last_through_an_epoch_and_change_no_bit(family, batches, new_trainer, compare):
    kept = compare(lambda: trained(new_trainer(family, gradient_accumulation_steps=batches)))
    assert kept == [False] + [True] * (3 * batches - 1)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
def test_copies_outlast_the_updates_that_fp16_skips(optim, graph_device, new_trainer, compare):
    def run():
        trainer = new_trainer(precision="fp16", optim=optim, max_steps=5)
        # Accelerate leaves fp16 out on a CPU.
        trainer.accelerator.native_amp = True
        scaler = trainer.accelerator.scaler = torch.amp.GradScaler(graph_device.type, 2.0**40, backoff_factor=2.0**-16)
        trainer.train()
        assert scaler.get_scale() == 2.0**8, "two updates were skipped"
        return trainer

    assert compare(run) == [False] + [True] * 4


def test_a_run_resumes_exactly(new_trainer, tmp_path, caplog):
    caplog.set_level("INFO", "lsaccel")
    whole = trained(new_trainer(max_steps=4, save_strategy="steps", save_steps=2))
    resumed = trained(new_trainer(max_steps=4), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert caplog.text.count("FP8: Adam writes copies of") == 2
    assert flatten(resumed.model).fp8_copies is None, "their memory is given back"


def test_copies_are_made_again_after_evaluating_and_saving_and_for_each_epoch(new_trainer, compare):
    def run():
        schedule = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 6}
        trainer = new_trainer(max_steps=8, **schedule)
        trainer.compute_metrics = editing(trainer.model, lambda predictions: {})
        trainer.model.register_state_dict_pre_hook(editing(trainer.model))
        return trained(trainer)

    assert compare(run) == [False, True, True, True, False, True, False, False]


def test_a_second_run_follows_edits_and_the_best_model(new_trainer, compare):
    def run():
        schedule = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
        trainer = trained(new_trainer(max_steps=2, load_best_model_at_end=True, greater_is_better=True, **schedule))
        edit(trainer.model)
        trainer.args.eval_strategy = trainer.args.save_strategy = "no"
        return trained(trainer)

    assert compare(run) == [False, False, False, True]


def test_edits_are_followed_after_a_run_was_interrupted(new_trainer, compare):
    def run():
        def interrupting(examples):
            if trainer.state.global_step:
                raise KeyboardInterrupt
            return collate(examples)

        trainer = new_trainer(extras={"data_collator": interrupting})
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        for _ in range(2):
            edit(trainer.model)
            trainer.training_step(trainer.model, collate(sentences(4)))
        edit(trainer.model)
        trainer.data_collator = collate
        return trained(trainer)

    assert compare(run) == [False, False, False, False, True, True]


def test_a_callback_that_is_added_later_ends_custody(new_trainer, compare):
    def run():
        def adding(examples):
            if trainer.state.global_step == 2:
                trainer.add_callback(Edits)
            return collate(examples)

        trainer = new_trainer(max_steps=4, extras={"data_collator": adding})
        return trained(trainer)

    assert compare(run) == [False, True, False, False]


def test_an_edit_by_a_hook_that_comes_and_goes_is_followed(new_trainer, compare):
    def run():
        def hooking(examples):
            if trainer.state.global_step == 1:
                hook = trainer.model.register_forward_hook(editing(trainer.model, lambda *args: hook.remove()))
            return collate(examples)

        trainer = new_trainer(gradient_accumulation_steps=2, extras={"data_collator": hooking})
        return trained(trainer)

    assert compare(run) == [False, True, False, False, True]


def patch(owner_of, name):
    def install(trainer, patches):
        owner = owner_of(trainer)
        patches.setattr(owner, name, editing(trainer.model, getattr(owner, name)))

    return install


def subclass(trainer, patches):
    class Own(hf_ext.Seq2SeqTrainer):
        log = editing(trainer.model, hf_ext.Seq2SeqTrainer.log)

    trainer.__class__ = Own


def own_optimizer(trainer, patches):
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.5)


def own_schedule(trainer, patches):
    rate = editing(trainer.model, lambda step: 1.0)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), rate)


def own_loss(trainer, patches):
    trainer.compute_loss_func = editing(
        trainer.model, lambda outputs, labels, **kwargs: outputs.logits.float().square().mean()
    )
    trainer.data_collator = collate_with_decoder_input


def global_hook(trainer, patches):
    return register_optimizer_step_post_hook(editing(trainer.model))


WAYS = {
    "callback": lambda trainer, patches: trainer.add_callback(Edits),
    "patched callback": patch(lambda trainer: trainer.callback_handler.callbacks[0], "on_step_end"),
    "subclass": subclass,
    "patched trainer": patch(lambda trainer: trainer, "store_flos"),
    "patched base class": patch(lambda trainer: transformers.Trainer, "get_batch_samples"),
    "patched model": patch(lambda trainer: trainer.model, "zero_grad"),
    "patched accelerator": patch(lambda trainer: trainer.accelerator, "autocast"),
    "patched optimizer": patch(lambda trainer: type(trainer.create_optimizer()), "step"),
    "patched scheduler": patch(lambda trainer: torch.optim.lr_scheduler.LambdaLR, "get_lr"),
    "optimizer": own_optimizer,
    "optimizer's hook": lambda trainer, _: trainer.create_optimizer().register_step_post_hook(editing(trainer.model)),
    "hook on all optimizers": global_hook,
    "schedule": own_schedule,
    "loss": own_loss,
}


@pytest.mark.parametrize("way", WAYS)
def test_there_are_no_copies_where_the_users_code_runs_at_every_update(way, new_trainer, compare, monkeypatch):
    def run():
        trainer = new_trainer(max_steps=2)
        with monkeypatch.context() as patches, WAYS[way](trainer, patches) or contextlib.nullcontext():
            return trained(trainer)

    assert compare(run) == []
