"""The flags that `lsaccel train` chooses when it is given no --arch."""

import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lsaccel.cli import train_recipe
from lsaccel.errors import UserError
from tests.support.fairseq_runs import load_checkpoint, run

SHORT_SEARCH = '{"chrf": true, "beam": 1, "max_len_b": 3}'
H100, T4 = SimpleNamespace(major=9, total_memory=80 << 30), SimpleNamespace(major=7, total_memory=15 << 30)


@pytest.fixture
def chosen(corpus, monkeypatch):
    """The chosen flags by name, for a corpus that is said to have `tokens` pieces."""

    def choose(*words, card=None, cards=1, tokens=500_000, data=corpus):
        monkeypatch.setattr(train_recipe, "_card", lambda given: card)
        monkeypatch.setattr(train_recipe, "read_dataset", lambda stem: (range(tokens), None))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        line = " ".join(train_recipe.choose([str(data), *map(str, words)]).words)
        return dict(flag.partition(" ")[::2] for flag in f" {line}".split(" --")[1:])

    return choose


def test_the_model_and_the_batch_follow_the_corpus_and_the_card(chosen):
    small, large = chosen(card=H100), chosen(card=T4, cards=2, tokens=10**9)
    assert (small["encoder-embed-dim"], small["dropout"], small["max-tokens"]) == ("512", "0.3", "4096")
    assert "bf16" in small and "update-freq" not in small and small["max-update"] == small["total-num-update"]
    assert (large["encoder-embed-dim"], large["dropout"]) == ("1024", "0.1") and "fp16" in large
    assert [large[name] for name in ("distributed-world-size", "max-tokens", "update-freq")] == ["2", "4096", "4"]
    assert not {"fp16", "bf16"} & chosen().keys()


def test_the_users_flags_take_the_place_of_choices_and_the_rest_follows(chosen):
    flags = chosen("--max-update=500", "--fp16", "--criterion", "cross_entropy", "--dropout", 0, card=H100)
    assert not {"max-update", "bf16", "criterion", "label-smoothing", "dropout"} & flags.keys()
    assert (flags["total-num-update"], flags["save-interval-updates"]) == ("500", "50")
    assert (flags["optimizer"], flags["lr"], flags["warmup-updates"]) == ("muon", "0.004", "50")
    assert chosen("--optimizer", "adam", card=H100)["lr"] == "0.001"
    assert chosen("--zero-sharding", "os", card=H100)["optimizer"] == "adam"
    assert "adam-betas" not in chosen("--optimizer", "sgd")
    assert chosen("--arch", "lstm") == {}


def test_a_run_that_ends_with_an_epoch_is_not_cut_short_and_saves_then(chosen):
    assert not {"max-update", "total-num-update", "save-interval"} & chosen("--max-epoch", 7).keys()
    assert "save-interval" not in chosen("--max-epoch", 7, "--max-update", 9000)


def test_fine_tuning_leaves_the_model_to_the_checkpoint(chosen):
    flags = chosen("--finetune-from-model", "best.pt", card=H100)
    assert not {"arch", "encoder-embed-dim", "share-all-embeddings"} & flags.keys()
    assert (flags["optimizer"], flags["lr"]) == ("adam", "0.0001")


def test_folders_that_lack_a_split(chosen, corpus, tmp_path):
    for split in ("valid", "train"):
        shutil.copytree(corpus, tmp_path / split, ignore=shutil.ignore_patterns(f"{split}.*"))
    flags = chosen(data=tmp_path / "valid")
    assert "disable-validation" in flags and "eval-bleu" not in flags
    with pytest.raises(UserError, match="has no training data"):
        chosen(data=tmp_path / "train")


def test_the_docs_show_the_table():
    page = (Path(__file__).parents[2] / "docs/train.md").read_text(encoding="utf-8")
    for size in (train_recipe._ON_CPU, *train_recipe._ON_GPU):
        cells = (f"{size.layers} + {size.layers}", f"{size.width:,}", f"{size.feed_forward:,}", size.heads)
        assert " | ".join(map(str, (*cells, size.dropout, f"{size.batch:,}", size.optimizer.title()))) in page


def test_a_run_prints_flags_that_repeat_it_and_draws_its_curves(corpus, tmp_path):
    small = ("--encoder-embed-dim", 16, "--max-update", 3, "--eval-bleu-args", SHORT_SEARCH)
    result = run("lsaccel", "train", corpus, *small, cwd=tmp_path)
    assert len(re.findall(r"^update \d of 3: validation loss \S+, BLEU \S+, chrF ", result.stdout, re.M)) == 3
    assert (tmp_path / "checkpoints/curves.png").read_bytes().startswith(b"\x89PNG")
    printed = shlex.split(re.search(r"^  lsaccel train (.*)", result.stdout, re.M)[1])
    run("train", *printed, "--user-dir", "lsaccel", "--save-dir", tmp_path / "again")
    first, again = (load_checkpoint(tmp_path / name / "checkpoint_last.pt") for name in ("checkpoints", "again"))
    assert torch.equal(*(each["model"]["decoder.layers.0.fc1.weight"] for each in (first, again)))
