"""A model refuses other dictionaries, SentencePiece models and languages than its own, and can travel with them."""

import shutil

import pytest
import torch
from fairseq.data import Dictionary
from sentencepiece import SentencePieceProcessor

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint import vocabulary
from lsaccel.text.grammar import write_synthetic_corpus
from lsaccel.text.prepare import prepare
from tests.fairseq_ext.optimizer_runs import FP16, LS_NAMES, LSACCEL, column, last
from tests.support.fairseq_runs import generate, load_checkpoint, run, run_python, train, validate

FLAG = "--allow-other-vocabulary"
RECIPE = (*LSACCEL, *FP16, "--share-all-embeddings", "--store-ema", "--disable-validation")


def prepared(folder, seed):
    write_synthetic_corpus(folder / "raw", {"train": 60, "valid": 2, "test": 3}, seed=seed)
    prefixes = {f"{split}pref": folder / "raw" / split for split in ("train", "valid", "test")}
    prepare(source_lang="en", target_lang="de", **prefixes, destdir=folder / "bin", vocab_size=120, byte_fallback=False)
    return folder / "bin"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("own"), seed=0)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of the same size, so that the weights load."""
    return prepared(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    """Trained without -s and -t."""
    folder = tmp_path_factory.mktemp("model")
    train(data, folder, *RECIPE, *LS_NAMES, "--max-update", 2, "--bpe", "sentencepiece")
    return last(folder)


def interactive(data, model, *flags, **options):
    return run("interactive", data, "--path", model, "--max-len-b", 3, *flags, stdin="A dog\n", **options)


COMMANDS = {
    "resume": lambda data, model, *flags, **options: train(
        data, "out", *RECIPE, "--restore-file", model, "--max-update", 3, *flags, **options
    ),
    "fine-tune": lambda data, model, *flags, **options: train(
        data, "out", *RECIPE, "--finetune-from-model", model, "--max-update", 1, *flags, **options
    ),
    "generate": lambda data, model, *flags, **options: generate(data, model, *LSACCEL, "--beam", 1, *flags, **options),
    "validate": lambda data, model, *flags, **options: validate(data, model, *LSACCEL, *flags, **options),
    "interactive": lambda data, model, *flags, **options: interactive(data, model, *LSACCEL, *flags, **options),
    "export": lambda data, model, *flags, **options: run(
        "lsaccel", "export", model, "out", "--folder", "--data", data, *flags, **options
    ),
}


def refusal(result):
    assert result.returncode == 1 and FLAG in result.stderr.splitlines()[-1], result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_another_dictionary_is_refused_unless_it_is_meant(data, other, model, command):
    message = refusal(COMMANDS[command](other, model, check=False))
    assert str(data / "dict.en.txt") in message and str(other / "dict.en.txt") in message
    assert "was trained with the dictionary" in COMMANDS[command](other, model, FLAG).output


@pytest.mark.parametrize("command", ["resume", "fine-tune"])
def test_a_folder_in_place_of_a_checkpoint_does_not_train_from_scratch(data, model, command):
    result = COMMANDS[command](data, model.parent, check=False)
    assert result.returncode == 1 and f"{model.parent} is a folder" in result.stderr


def test_another_sentencepiece_model_is_refused(data, other, model):
    flags = (*LSACCEL, "--bpe", "sentencepiece", "--sentencepiece-model")
    assert interactive(data, model, *flags, data / "sentencepiece.model").hypotheses
    message = refusal(interactive(data, model, *flags, other / "sentencepiece.model", check=False))
    assert str(data / "sentencepiece.model") in message and str(other / "sentencepiece.model") in message


def test_the_other_direction_is_refused(data, model):
    message = refusal(generate(data, model, *LSACCEL, "-s", "de", "-t", "en", check=False))
    assert "trained on en to de, but this run is de to en" in message


def entries(*symbols, side="source", language="en"):
    dictionary = Dictionary()
    for symbol in symbols:
        dictionary.add_symbol(symbol)
    return [vocabulary.TaskDictionary(side, language, "/data/dict.txt", dictionary)]


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("a b", "a b c", True),
        ("a b madeupword0000", "a b c d", True),
        ("a b <mask>", "a b", True),
        ("a [de_DE] <mask>", "a [de_DE] [fr_XX] <mask>", True),
        ("a b", "b a", False),
        ("a b", "a", False),
        ("a b", "a c b", False),
        ("a [de_DE] [fr_XX] <mask>", "a [fr_XX] [de_DE] <mask>", False),
        ("a __de__", "a b __de__", False),
    ],
)
def test_only_entries_that_change_their_ids_are_a_difference(old, new, fits):
    saved = vocabulary.describe(entries(*old.split()), ["en", "de"], None)
    assert fits == (not list(vocabulary.differences(saved, entries(*new.split()), ["eng_Latn", "German"], None)))


def test_a_multilingual_models_dictionaries_are_compared_by_language():
    each = [*entries("a", side=None), *entries("b", side=None, language="de")]
    saved = vocabulary.describe(each, None, None)
    assert not list(vocabulary.differences(saved, entries("b", language="de"), None, None))
    assert "has been replaced" in next(vocabulary.differences(saved, entries("a", language="de"), None, None))


def test_a_file_that_is_no_sentencepiece_model_does_not_stop_training(tmp_path, caplog):
    (tmp_path / "sentencepiece.model").write_text("version https://git-lfs\n")
    assert vocabulary.describe([], None, tmp_path / "sentencepiece.model")["sentencepiece"] is None
    assert "not recorded" in caplog.text


def test_a_later_format_is_refused():
    with pytest.raises(UserError, match="format 2"):
        vocabulary.read_vocabulary({vocabulary.RECORD: {"format": 2}})


def test_format_1_of_the_record_still_matches():
    """Checkpoints hold this digest, so the way that it is computed must never change."""
    digest = "7fcbfce6f85626355ebc3630ab7500864259b1555c44087c8c5c74c22ddbd173"
    fingerprint = {"file": "", "size": 6, "sha256": digest, "side": "source", "language": "en", "added": []}
    saved = {"format": 1, "languages": None, "dictionaries": [fingerprint], "sentencepiece": None}
    assert not list(vocabulary.differences(saved, entries("▁a", "ß"), None, None))


@pytest.fixture(scope="module")
def appended(data, tmp_path_factory):
    """The same data with two more entries, and a split in which one of them stands for an unknown word."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("appended") / "bin")
    for language in ("en", "de"):
        with open(folder / f"dict.{language}.txt", "a") as file:
            file.write("new 1\nnewer 1\n")
        (folder / f"raw.en-de.{language}").write_text("a newer\n")
        (folder / f"unknown.en-de.{language}").write_text("a never-seen\n")
    return folder


def test_appended_entries_get_new_rows_in_training(appended, model, tmp_path):
    resumed = train(appended, tmp_path, *RECIPE, "--restore-file", model, "--max-update", 3, "--lr", 1e-3)
    assert column(resumed, "num_updates") == [3]
    before, after = (load_checkpoint(path) for path in (model, last(tmp_path)))
    old, new = (each["model"]["decoder.output_projection.weight"] for each in (before, after))
    assert len(new) == len(old) + 2 and (new[:-2] - old).abs().max() < 0.01 and new[-2:].std() > 0.05
    old, new = (each["last_optimizer_state"]["state"][0] for each in (before, after))
    assert new["step"] == 3 and (new["exp_avg_sq"][:-2] >= 0.99 * old["exp_avg_sq"]).all()


def test_appended_entries_are_unknown_words_in_translation(data, appended, model, tmp_path):
    texts = ("--testpref", appended / "raw.en-de", "--srcdict", appended / "dict.en.txt", "--joined-dictionary")
    run("preprocess", "-s", "en", "-t", "de", *texts, "--destdir", tmp_path)
    unknown = ("--dataset-impl", "raw", "--gen-subset", "unknown")
    expected = generate(appended, model, *LSACCEL, *unknown).hypotheses
    assert generate(tmp_path, model, *LSACCEL).hypotheses == expected != {}


FROM_PRETRAINED = """
import sys
from fairseq.models.transformer import TransformerModel
hub = TransformerModel.from_pretrained(sys.argv[1])
print("lsaccel.fairseq_ext.patches" in sys.modules, hub.encode("The dog sleeps.").tolist())
print(hub.translate("The dog sleeps.", beam=1, max_len_a=0, max_len_b=4))
"""


@pytest.mark.parametrize("recorded", [True, False], ids=["with-record", "without-record"])
def test_a_model_folder_opens_anywhere(data, model, tmp_path, recorded):
    own = shutil.copytree(data, tmp_path / "data")
    checkpoint = load_checkpoint(model)
    checkpoint["cfg"]["task"]["data"] = str(own)
    if not recorded:
        del checkpoint[vocabulary.RECORD]
        checkpoint["cfg"]["task"].update(source_lang=None, target_lang=None)
    torch.save(checkpoint, last(tmp_path))
    run("lsaccel", "export", tmp_path, tmp_path / "new" / "model", "--folder")
    shutil.rmtree(own)
    folder = (tmp_path / "new" / "model").rename(tmp_path / "new" / "handed over")

    names = {"model.pt", "dict.en.txt", "dict.de.txt", "sentencepiece.model", "sentencepiece.bpe.model"}
    assert {path.name for path in folder.iterdir()} == names
    exported = load_checkpoint(folder / "model.pt")
    assert "last_optimizer_state" not in exported and "ema" not in exported["extra_state"]
    assert all(
        torch.equal(value, checkpoint["model"][name]) for name, value in exported["model"].items() if "weight" in name
    )
    ids = SentencePieceProcessor(str(data / "sentencepiece.model")).encode("The dog sleeps.")
    assert f"False {[*ids, 2]}" in run_python(FROM_PRETRAINED, folder).stdout
    translated = run("lsaccel", "translate", folder, "--beam", 1, stdin="The dog sleeps.\n").stdout
    assert translated.count("\n") == 1
    if recorded:
        assert translated == run("lsaccel", "translate", model, "--beam", 1, stdin="The dog sleeps.\n").stdout
        assert COMMANDS["fine-tune"](data, folder / "model.pt").losses


def test_a_checkpoint_with_its_vocabulary_beside_it_translates(data, model, tmp_path):
    for path in (model, *data.glob("dict.*"), data / "sentencepiece.model"):
        shutil.copy(path, tmp_path)
    result = run("lsaccel", "translate", tmp_path, "--beam", 1, stdin="A dog\n")
    assert f"vocabulary in {tmp_path}" in result.stderr and result.stdout.count("\n") == 1


def test_models_of_different_vocabularies_are_not_averaged(model, tmp_path):
    checkpoint = load_checkpoint(model)
    checkpoint[vocabulary.RECORD]["dictionaries"][1]["sha256"] = "0"
    torch.save(checkpoint, tmp_path / "other.pt")
    refusal(run("lsaccel", "export", model, tmp_path / "other.pt", tmp_path / "mean.pt", check=False))
