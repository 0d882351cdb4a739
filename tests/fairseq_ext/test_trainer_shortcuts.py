"""The loop's quicker ways give stock's answers."""

import inspect
import os
import pickle

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary, LanguagePairDataset, indexed_dataset, language_pair_dataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass.configs import FairseqConfig
from fairseq.models import BaseFairseqModel
from omegaconf import DictConfig, OmegaConf

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.trainer.data import look_ahead, speed_up
from lsaccel.fairseq_ext.trainer.shortcuts import ModuleWalks, wrap_config_getattr
from tests.fairseq_ext.models import pair

BATCHES = [np.array([3]), np.arange(40), np.array([], dtype=np.int64), np.array([7, 7, 1, 39]), np.arange(20, 29)]


def mapped(path, vocabulary, seed):
    rng = np.random.default_rng(seed)
    builder = indexed_dataset.make_builder(f"{path}.bin", "mmap", vocab_size=vocabulary)
    for _ in range(40):  # ids from 0, so that padding and end marks also occur inside sentences
        builder.add_item(torch.from_numpy(rng.choice([0, 1, 2, 5, 9, vocabulary - 1], rng.integers(1, 7))))
    builder.finalize(f"{path}.idx")
    return indexed_dataset.MMapIndexedDataset(str(path))


def pairs(folder, vocabulary=50, **options):
    source, target = mapped(folder / "source", vocabulary, 1), mapped(folder / "target", vocabulary, 2)
    return LanguagePairDataset(source, source.sizes, Dictionary(), target, target.sizes, Dictionary(), **options)


def epochs(dataset, **options):
    return EpochBatchIterator(dataset, dataset.collater, BATCHES, reuse_dataloader=True, **options)


def plain(value):
    if isinstance(value, dict):
        return [(key, plain(each)) for key, each in value.items()]
    return (value.dtype, value.tolist()) if torch.is_tensor(value) else (type(value), value)


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({}, True),
        ({"left_pad_source": False, "left_pad_target": True}, True),
        ({"pad_to_multiple": 4, "eos": 9, "vocabulary": 70_000}, True),
        ({"append_bos": True}, False),
        ({"input_feeding": False}, False),
        ({"remove_eos_from_source": True, "append_eos_to_target": True}, False),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_batches_are_stocks(tmp_path, options, whole, workers):
    dataset = pairs(tmp_path, **options)
    stock, ours = epochs(dataset), speed_up(speed_up(epochs(dataset, num_workers=workers, buffer_size=3)))
    assert hasattr(ours.dataset, "__getitems__") == whole
    assert plain(ours.first_batch) == plain(stock.first_batch)
    for _ in range(2):
        got = []
        for sample in ours.next_epoch_itr():
            got.append(plain(sample))
            look_ahead(ours, 2, lambda sample: sample)
        assert got == list(map(plain, stock.next_epoch_itr()))
    # fairseq 0.12.2 keeps its workers, and each takes five seconds to stop if left to the garbage collector.
    if ours.dataloader.persistent_workers:
        ours.dataloader._iterator._shutdown_workers()


@pytest.mark.parametrize("place", ["the data set", "its class", "its module"])
def test_a_users_own_collating_runs(tmp_path, place, monkeypatch):
    dataset = pairs(tmp_path)
    owner = {"the data set": dataset, "its class": LanguagePairDataset, "its module": language_pair_dataset}[place]
    name = "collate" if owner is language_pair_dataset else "collater"
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stock(*args, **kwargs) | {"mine": 1})
    assert next(speed_up(epochs(dataset)).next_epoch_itr())["mine"] == 1


def test_a_truncated_data_file_is_an_error(tmp_path):
    pairs(tmp_path)
    os.truncate(tmp_path / "source.bin", 20)
    source = indexed_dataset.MMapIndexedDataset(str(tmp_path / "source"))
    dataset = LanguagePairDataset(source, source.sizes, Dictionary(), source, source.sizes, Dictionary())
    with pytest.raises(UserError, match=r"source\.bin is shorter than its index"):
        list(speed_up(epochs(dataset)).next_epoch_itr())


def test_a_spawned_loader_can_be_given_the_dataset(tmp_path):
    ours = speed_up(epochs(pairs(tmp_path)))
    dataset, collate = pickle.loads(pickle.dumps((ours.dataset, ours.collate_fn)))
    assert plain(collate(dataset.__getitems__(BATCHES[0]))) == plain(ours.first_batch)


def test_looking_ahead_consumes_nothing_and_keeps_an_error_for_its_turn(tmp_path):
    def prepare(sample):
        if sample.get("nsentences") == 4:
            raise ValueError("a bad batch")
        return {**sample, "prepared": True}

    batches = epochs(pairs(tmp_path))
    epoch = batches.next_epoch_itr(shuffle=False)
    next(epoch)
    look_ahead(batches, 100, prepare)
    assert batches.state_dict()["iterations_in_epoch"] == 1
    assert next(epoch)["nsentences"] == 40 and next(epoch) == {"prepared": True}
    with pytest.raises(ValueError, match="a bad batch"):
        next(epoch)


def test_config_lookups_give_omegaconfs_answers(monkeypatch):
    def answer(read, config, key):
        try:
            return read(config, key)
        except Exception as error:
            return type(error)

    # An earlier test may have installed the shortcut already.
    slow = inspect.unwrap(DictConfig.__getattr__)
    monkeypatch.setattr(DictConfig, "__getattr__", wrap_config_getattr(slow))
    odd = OmegaConf.create({"n": 1, "link": "${n}", "text": "a${n}", "later": "???", "none": None, "list": [1]})
    full = OmegaConf.structured(FairseqConfig)
    for config in (odd, full, full.common, full.distributed_training, full.optimization, full.dataset):
        for key in [*config, "absent"]:
            got, expected = answer(getattr, config, key), answer(slow, config, key)
            assert got is expected or (type(got), got) == (type(expected), expected)
    odd.n = 2
    assert (odd.n, odd.link) == (2, 2)


def test_module_walks_are_spared_only_while_they_change_nothing(monkeypatch):
    class Listener(torch.nn.Module):
        def set_num_updates(self, num_updates):
            calls.append(num_updates)

    class Counting(torch.nn.Module):
        def train(self, mode=True):
            calls.append("train")

    model, calls = BaseFairseqModel(), []
    model.layers = torch.nn.ModuleList([torch.nn.Dropout()])
    walks = ModuleWalks(model)
    with monkeypatch.context() as patch:
        for walk in ("modules", "children"):
            patch.setattr(BaseFairseqModel, walk, None)  # a walk would fail
        walks.train()
        walks.set_num_updates(1)
    model.layers[0].eval()
    walks.train()
    assert model.layers[0].training
    model.layers.extend([Listener(), Counting()])
    walks.train()
    walks.set_num_updates(2)
    assert calls == ["train", 2]


def test_a_fused_model_that_is_training_is_spared_both_walks(monkeypatch):
    model, calls = pair()[1], []
    walks = ModuleWalks(model)
    monkeypatch.setattr(type(model), "named_modules", lambda *args, **kwargs: calls.append("modules") or [])
    monkeypatch.setattr(type(model), "children", lambda *args: calls.append("children") or [])
    walks.train()
    walks.set_num_updates(1)
    assert calls == []
