"""Updates whose gradients are not finite are counted and shown, and a run in which they go on stops."""

import pytest
import torch
import transformers

from lsaccel import hf_ext
from tests.hf_ext.models import build, sentences, warnings_in
from tests.hf_ext.runs import logged, make_trainer


def trainer_with_nan_at(position, folder, callbacks=(), **settings):
    """Of each four sentences, the last is long enough to reach position 6."""
    model = build("bart")
    model.model.encoder.embed_positions.weight.data[position + 2] = torch.nan
    data = [each | {"input_ids": [5] * (8 if index % 4 == 3 else 4)} for index, each in enumerate(sentences(12))]
    settings = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", **settings}
    extras = {"train_dataset": data, "callbacks": list(callbacks)}
    return make_trainer(hf_ext.Seq2SeqTrainer, model, folder, extras=extras, **settings)


class ReadsGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *args, **kwargs):
        pass


@pytest.mark.parametrize("callbacks", [[], [ReadsGradients()]], ids=["plain", "with a callback"])
def test_the_log_counts_them_and_a_resumed_run_counts_on(callbacks, tmp_path, caplog):
    settings = {"max_steps": 12, "logging_steps": 4, "save_strategy": "steps", "save_steps": 8}
    trainer = trainer_with_nan_at(6, tmp_path, callbacks, **settings)
    trainer.train()
    assert logged(trainer, "skipped_updates") == [1, 2, 3, 3]
    assert trainer.model.lm_head.weight.isfinite().all()
    (warning,) = warnings_in(caplog)
    assert "An update was skipped" in warning

    resumed = trainer_with_nan_at(6, tmp_path, callbacks, **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    assert logged(resumed, "skipped_updates") == [1, 2, 3, 3]


def test_a_run_in_which_they_go_on_stops(tmp_path):
    trainer = trainer_with_nan_at(0, tmp_path, max_steps=1000, logging_steps=10)
    with pytest.raises(FloatingPointError, match="30 of the last 30 updates"):
        trainer.train()
