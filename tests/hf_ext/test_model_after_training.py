"""After `train()` the model is a plain transformers model, but for a fast `generate`."""

import copy
import io
from pathlib import Path

import pytest
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.engine.decoding import Search
from lsaccel.engine.run.stage import Stage
from tests.hf_ext.models import build, collate, collate_with_decoder_input, sentences, warnings_in
from tests.hf_ext.runs import assert_same_run, make_trainer

BATCH = collate_with_decoder_input(sentences(3))
IDS = BATCH["input_ids"], BATCH["attention_mask"], BATCH["decoder_input_ids"]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, source, mask, previous):
        return self.model(source, mask, previous, use_cache=False).logits


def trained(folder, family="bart", trainer_class=hf_ext.Seq2SeqTrainer, **settings):
    trainer = make_trainer(trainer_class, build(family), folder, **{"max_steps": 2} | settings)
    trainer.train()
    return trainer


def names_lsaccel(model):
    torch.save(model, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return b"lsaccel" in file.getvalue()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["export", "trace"])
def test_it_exports(route, tmp_path):
    model = Logits(trained(tmp_path, "t5").model.eval())
    if route == "export":
        torch.export.save(torch.export.export(model, IDS), tmp_path / "model.pt2")
        loaded = torch.export.load(tmp_path / "model.pt2").module()
    else:
        torch.jit.save(torch.jit.trace(model, IDS), tmp_path / "model.pt")
        loaded = torch.jit.load(tmp_path / "model.pt")
    other = IDS[0].flip(0), IDS[1].flip(0), IDS[2]
    torch.testing.assert_close(loaded(*other), model(*other))


@pytest.mark.parametrize("bf16", [False, True])
def test_its_pickles_open_without_lsaccel_during_training_and_after(bf16, tmp_path):
    during = []

    class Pickle(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            during.append(names_lsaccel(model))

    trainer = trained(tmp_path, bf16=bf16, extras={"callbacks": [Pickle()]})
    trainer.model.eval().generate(IDS[0], max_new_tokens=2)
    assert during == [False, False] and not names_lsaccel(trainer.model)
    assert torch.equal(Logits(copy.deepcopy(trainer.model))(*IDS), Logits(trainer.model)(*IDS))


def test_it_has_the_attributes_that_stock_leaves_even_after_an_error(tmp_path):
    class Fail(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    attributes = []
    for trainer_class in (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer):
        trainer = make_trainer(trainer_class, build("bart"), tmp_path, bf16=True, extras={"callbacks": [Fail()]})
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        attributes.append([set(vars(module)) for module in trainer.model.modules()])
    (own, *own_parts), (stock, *stock_parts) = attributes
    assert own_parts == stock_parts
    assert {name for name in own - stock if "lsaccel" not in name} == {"generate", "parameter_groups", "__getstate__"}


def test_generate_and_predict_stay_on_the_engine(tmp_path, monkeypatch, caplog):
    trainer, calls = trained(tmp_path, predict_with_generate=True, generation_max_length=5), []
    for owner in (Search, Stage):
        monkeypatch.setattr(
            owner, "__call__", lambda *a, call=owner.__call__, **k: calls.append(type(a[0])) or call(*a, **k)
        )
    trainer.model.eval().generate(IDS[0], max_new_tokens=2)
    assert calls == [Stage, Search]
    trainer.predict(sentences(3))
    assert calls[2:] == [Stage, Search, Stage, Stage] and warnings_in(caplog) == []


@pytest.mark.parametrize("second", [hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer])
def test_any_trainer_trains_it_again(second, tmp_path):
    own = make_trainer(second, trained(tmp_path).model, tmp_path)
    stock_class = transformers.Seq2SeqTrainer
    stock = make_trainer(stock_class, trained(tmp_path, trainer_class=stock_class).model, tmp_path)
    for trainer in (own, stock):
        trainer.train()
    assert_same_run(own, stock)


def test_a_model_that_the_user_converted_stays_so(tmp_path):
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, hf_ext.convert(build("t5"), loss_only=True), tmp_path, max_steps=1)
    trainer.train()
    assert trainer.model.train()(**BATCH).logits is None
    assert copy.deepcopy(hf_ext.convert(trained(tmp_path).model, loss_only=True)).train()(**BATCH).logits is None


@pytest.mark.gpu
def test_it_reaches_loader_workers_that_are_not_forked(tmp_path):
    model = trained(tmp_path, use_cpu=False).model
    loader = torch.utils.data.DataLoader(
        [0], collate_fn=SumOfWeights(model), num_workers=1, multiprocessing_context="forkserver"
    )
    assert list(loader) == [SumOfWeights(model)(None)]


class SumOfWeights:
    """Holds the model, as `DataCollatorForSeq2Seq` does."""

    def __init__(self, model):
        self.model = model

    def __call__(self, _):
        return [parameter.sum().item() for parameter in self.model.parameters()]


def test_a_model_and_optimizer_pickled_by_the_second_release_train_on():
    """Release 0d6afa6 saved the file after `train()`, with what its next three updates on one batch gave."""
    saved = torch.load(Path(__file__).with_name("release_0d6afa6.pt"), weights_only=False)
    model, optimizer, batch, losses = saved["model"], saved["optimizer"], collate(sentences(3)), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model.train()(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == pytest.approx(saved["losses"], rel=1e-5)
    generated = model.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=4)
    assert torch.equal(generated, saved["generated"])
