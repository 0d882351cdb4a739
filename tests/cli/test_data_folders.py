"""Prepared data on its way into training: any spelling of a language, and files that were cut short."""

import shutil

import pytest

from lsaccel.text.prepare import prepare
from tests.support.fairseq_runs import run, train


@pytest.fixture(scope="module")
def data(raw_corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hyphens") / "bin"
    prefixes = {f"{split}pref": raw_corpus / split for split in ("train", "valid")}
    prepare(source_lang="en-US", target_lang="de-CH", **prefixes, destdir=folder, vocab_size=200)
    return folder


def test_languages_with_hyphens_train_and_translate_without_being_named(data, tmp_path):
    assert "[de-CH] dictionary: 200 types" in train(data, tmp_path).stdout
    assert run("lsaccel", "translate", tmp_path, "--beam", 1, stdin="A dog.").stdout.count("\n") == 1


FLAGS = ("--arch", "transformer_tiny", "--optimizer", "adam", "--max-tokens", 100)


def test_another_spelling_is_told_the_folders_own(data):
    result = run("lsaccel", "train", data, *FLAGS, "-s", "en-US", "-t", "deu", check=False)
    assert result.stderr.endswith("spells deu as de-CH. Pass --target-lang de-CH\n")


def test_missing_validation_data_names_both_ways_out(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "bin", ignore=shutil.ignore_patterns("valid.*"))
    result = run("lsaccel", "train", folder, *FLAGS, check=False)
    assert result.stderr.endswith(
        "Prepare the data with --validpref, or pass --valid-subset train --disable-validation.\n"
    )
    train(folder, tmp_path / "run", "--valid-subset", "train", "--disable-validation")


@pytest.mark.parametrize(("suffix", "size"), [("bin", -2), ("bin", 0), ("idx", -1), ("idx", 12)])
def test_a_truncated_file_is_named(data, tmp_path, suffix, size):
    path = shutil.copytree(data, tmp_path / "bin") / f"train.en-US-de-CH.de-CH.{suffix}"
    path.write_bytes(path.read_bytes()[:size])
    result = run("lsaccel", "train", path.parent, *FLAGS, check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert f"{path} is cut short" in result.stderr.splitlines()[-1]
