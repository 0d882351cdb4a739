"""Ten updates of a trainer, stock's or lsaccel's."""

import pytest
import torch
import transformers

from tests.hf_ext.models import collate, sentences

UPDATES = 10


def make_trainer(trainer_class, model, folder, *, extras=None, **settings):
    defaults = {
        **{"max_steps": UPDATES, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4},
        # Adam would blow rounding errors up where a gradient is zero, as that of the keys' bias is.
        **{"learning_rate": 3e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 2},
        **{"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False},
        "use_cpu": True,
    }
    arguments = transformers.Seq2SeqTrainingArguments(folder, **defaults | settings)
    parts = {"data_collator": collate, "train_dataset": sentences(27), "eval_dataset": sentences(7, seed=1)}
    trainer = trainer_class(model=model, args=arguments, **parts | (extras or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_same_run(own, stock, tolerance=1e-4):
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert logged(own, name) == pytest.approx(logged(stock, name), rel=tolerance), (
            name,
            logged(own, name),
            logged(stock, name),
        )
    assert len(logged(own, "loss")) == UPDATES and own.state.total_flos == stock.state.total_flos
    torch.testing.assert_close(own.model.state_dict(), stock.model.state_dict(), rtol=0, atol=tolerance)
