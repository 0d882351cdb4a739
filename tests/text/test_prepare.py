"""The prepared folder is stock fairseq's, and is written whole or not at all."""

import gzip
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from lsaccel.cli.main import main
from lsaccel.errors import UserError
from lsaccel.text import binary, chunks, sampling
from lsaccel.text.grammar import synthetic_pairs
from lsaccel.text.prepare import prepare
from lsaccel.text.vocabulary import learn_vocabulary
from lsaccel.text.writing import new_folder
from tests.support.fairseq_runs import run

PAIRS = synthetic_pairs(200, seed=0)
LONG = ("dog " * 300, "Hund")


def write(prefix, pairs):
    for side, language in enumerate(("en", "de")):
        prefix.with_suffix(f".{language}").write_text("".join(f"{pair[side]}\n" for pair in pairs), encoding="utf-8")
    return prefix


def prepared(folder, pairs=PAIRS, name="bin", **options):
    settings = {"source_lang": "en", "target_lang": "de", "vocab_size": 150, "destdir": folder / name}
    prepare(trainpref=write(folder / "train", pairs), **settings | options)
    return folder / name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def sentences(folder, stem):
    from fairseq.data.indexed_dataset import MMapIndexedDataset

    pieces = SentencePieceProcessor(str(folder / "sentencepiece.model"))
    return [pieces.decode(ids.tolist()) for ids in MMapIndexedDataset(str(folder / stem))]


def test_the_folder_is_what_fairseq_preprocess_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_PAIRS", 7)
    monkeypatch.setattr(binary, "_BLOCK_SENTENCES", 11)
    valid = [*PAIRS[:5], ("", "Hund"), ("Ω unseen", "Hund")]
    ours = prepared(tmp_path, validpref=write(tmp_path / "valid", valid))
    pieces = SentencePieceProcessor(str(ours / "sentencepiece.model"))
    for split, pairs in (("train", PAIRS), ("valid", valid)):
        write(
            tmp_path / f"{split}-pieces",
            [[" ".join(p) for p in pieces.encode(list(pair), out_type=str)] for pair in pairs],
        )
    run(
        *("preprocess", "-s", "en", "-t", "de", "--srcdict", ours / "dict.en.txt", "--joined-dictionary"),
        *("--trainpref", "train-pieces", "--validpref", "valid-pieces", "--destdir", "stock"),
        cwd=tmp_path,
    )
    stock, mine = contents(tmp_path / "stock"), contents(ours)
    del stock["preprocess.log"], mine["sentencepiece.model"]
    assert mine == stock
    assert len(mine) == 10
    assert len(mine["dict.de.txt"].splitlines()) + 4 == 150


@pytest.mark.parametrize("size", [65_499, 65_500, 70_000])
def test_large_vocabularies_use_fairseqs_id_type(tmp_path, size):
    from fairseq.data.indexed_dataset import MMapIndexedDataset, best_fitting_int_dtype

    writer = binary.DatasetWriter(tmp_path / "data", size)
    writer.add([[size - 1, 2], [5, 6, 2]])
    writer.finish()
    dataset = MMapIndexedDataset(str(tmp_path / "data"))
    assert [ids.tolist() for ids in dataset] == [[size - 1, 2], [5, 6, 2]]
    assert (tmp_path / "data.bin").stat().st_size == 5 * np.dtype(best_fitting_int_dtype(size)).itemsize


def test_a_compressed_utf16_table_gives_the_same_folder(tmp_path):
    rows = "".join(f"{source}\t{target}\r\n".replace(" ", "\u2028", 1) for source, target in PAIRS)
    (tmp_path / "table.tsv.gz").write_bytes(gzip.compress(f"{rows}\r\n\r\n".encode("utf-16")))
    arguments = ["prepare", "-s", "en", "-t", "de", "--trainpref", tmp_path / "table", "--vocab-size", 150]
    assert main(list(map(str, [*arguments, "--destdir", tmp_path / "new" / "bin"]))) == 0
    assert contents(tmp_path / "new" / "bin") == contents(prepared(tmp_path))


def test_any_script_comes_back(tmp_path):
    pairs = [("我们 喜欢 猫。", "Мы любим кошек."), ("مرحبا بالعالم", "नमस्ते दुनिया 😀"), ("<3 #fairseq", "สวัสดี")]
    folder = prepared(tmp_path, PAIRS + pairs, vocab_size=200)
    assert sentences(folder, "train.en-de.en") == [source for source, _ in PAIRS + pairs]
    assert sentences(folder, "train.en-de.de") == [target for _, target in PAIRS + pairs]


def test_bad_pairs_leave_training_data_but_not_test_data(tmp_path, capsys):
    pairs = [("", "Hund"), *PAIRS[:100], ("dog", " "), ("", ""), LONG, ("dog " * 1100, "Hund"), *PAIRS[100:]]
    folder = prepared(tmp_path, pairs, testpref=write(tmp_path / "test", pairs))
    report = capsys.readouterr().err
    assert "train: 200 pairs; dropped 3 with an empty side and 2 longer than 250 pieces" in report
    assert "test: 205 pairs; kept 3 with an empty side and 1 longer than 1,023 pieces" in report
    assert sentences(folder, "test.en-de.en") == [source.strip() for source, _ in pairs]
    assert contents(prepared(tmp_path, name="clean")).items() <= contents(folder).items()


def test_max_length_counts_pieces_and_survives_a_huge_word(tmp_path):
    folder = prepared(tmp_path, [*PAIRS, ("x" * 70_000, "Hund")], max_length=20)
    pieces = SentencePieceProcessor(str(folder / "sentencepiece.model"))
    short = [source for source, target in PAIRS if max(map(len, pieces.encode([source, target]))) <= 20]
    assert 0 < len(short) < len(PAIRS)
    assert sentences(folder, "train.en-de.en") == short


def test_character_coverage_leaves_out_the_rarest(tmp_path):
    for coverage, known in ((1.0, True), (0.999, False)):
        folder = prepared(tmp_path, [*PAIRS, ("Ω", "Hund")], name=str(coverage), character_coverage=coverage)
        assert ("Ω" in (folder / "dict.en.txt").read_text(encoding="utf-8")) is known


def test_repeat_multiplies_only_the_training_pairs(tmp_path):
    folder = prepared(tmp_path, validpref=tmp_path / "train", repeat=3)
    targets = [target for _, target in PAIRS]
    assert sentences(folder, "train.en-de.de") == targets * 3
    assert sentences(folder, "valid.en-de.de") == targets


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PAIRS, {"vocab_size": 8000}, r"8000 is too large for .*train\.en.*--vocab-size \d+ or less"),
        (PAIRS, {"vocab_size": 20}, r"20 is too small for .*train\.en"),
        (PAIRS, {"vocab_size": 1}, "1 is too small"),
        ([("a", "b"), ("c\nd", "e")], {}, "has 3 lines but .* has 2"),
        ([], {}, "no sentences in"),
        ([("a", ""), LONG], {}, "every pair in .* has an empty side or is longer than 250"),
        (PAIRS, {"testpref": "absent"}, "found neither absent.en"),
        (PAIRS, {"target_lang": "en"}, "both languages"),
        (PAIRS, {"target_lang": "../de"}, "cannot name a language"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, pairs, options, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, pairs, name="new/bin", **options)
    assert sorted(contents(tmp_path)) == ["train.de", "train.en"]


def test_an_interruption_leaves_nothing_behind(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(binary.DatasetWriter, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepared(tmp_path)
    assert sorted(contents(tmp_path)) == ["train.de", "train.en"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("existing", [False, True])
def test_a_killed_run_can_be_repeated(tmp_path, name, existing):
    if existing:
        (tmp_path / "bin").mkdir()
    prelude = (
        "import os, signal, lsaccel.text.binary as binary\n"
        f"binary.DatasetWriter.finish = lambda *_: os.kill(os.getpid(), signal.{name})"
    )
    flags = ("-s", "en", "-t", "de", "--trainpref", write(tmp_path / "train", PAIRS), "--vocab-size", 150)
    assert run("lsaccel", "prepare", *flags, "--destdir", tmp_path / "bin", prelude=prelude, check=False).returncode
    assert bool(list(tmp_path.rglob(".lsaccel*"))) == (name == "SIGKILL")
    assert len(contents(prepared(tmp_path))) == 7
    assert not list(tmp_path.rglob(".lsaccel*"))


def test_two_runs_cannot_write_one_folder(tmp_path):
    with new_folder(tmp_path / "bin"), pytest.raises(UserError, match="another run is writing"):
        prepared(tmp_path)


def test_the_suggested_vocabulary_size_works(tmp_path):
    with pytest.raises(UserError) as refusal:
        prepared(tmp_path, vocab_size=8000)
    size = int(str(refusal.value).split()[-3])
    assert len(SentencePieceProcessor(str(prepared(tmp_path, vocab_size=size) / "sentencepiece.model"))) == size


def test_an_empty_folder_is_filled_and_a_full_one_is_kept(tmp_path):
    (tmp_path / "bin").mkdir()
    before = contents(prepared(tmp_path))
    assert len(before) == 7
    with pytest.raises(UserError, match="already exists"):
        prepared(tmp_path, vocab_size=120)
    assert contents(tmp_path / "bin") == before


@pytest.mark.parametrize("filler", ["", "猫" * 100])
def test_the_sample_is_bounded_in_bytes_spread_out_and_has_every_character(tmp_path, monkeypatch, filler):
    monkeypatch.setattr(sampling, "_SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(sampling, "_BYTES_PER_PIECE", 1)
    pairs = [(f"{number:05}{filler}", f"{number:05}!") for number in range(4001)] + [("Ω", "ω")]
    with mock.patch("lsaccel.text.prepare.learn_vocabulary", wraps=learn_vocabulary) as learning:
        prepared(tmp_path, pairs, vocab_size=40)
    sample = learning.call_args.args[0]
    assert 19_000 < len("".join(sample).encode()) < 21_000
    assert set("".join(sample)) == set("".join(map("".join, pairs)))
    assert 0.45 < np.mean([sentence >= "02000" for sentence in sample]) < 0.55


def test_memory_grows_by_only_a_few_bytes_for_each_pair(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(sampling, "_BYTES_PER_PIECE", 1)
    monkeypatch.setattr(chunks, "_CHUNK_PAIRS", 100)
    monkeypatch.setattr(binary, "_BLOCK_SENTENCES", 100)

    def peak_bytes(copies):
        prefix = write(tmp_path / f"train{copies}", PAIRS * copies)
        tracemalloc.start()
        try:
            prepare(lang_pairs=["en-de"], trainpref=prefix, destdir=f"{prefix}-bin", vocab_size=150, workers=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak_bytes(15)
    assert peak_bytes(60) - small < 30 * 45 * len(PAIRS)
