"""Several corpora and language pairs make one folder, with a report on the pairs that would do harm."""

import json
from unittest import mock

import pytest

from lsaccel.languages import read_multilingual
from lsaccel.text import chunks, sampling
from lsaccel.text.pieces import load_model, read_dictionary
from lsaccel.text.vocabulary import learn_vocabulary
from tests.text.test_prepare import PAIRS, contents, prepared, write
from tests.text.test_tables import tabs
from tests.text.test_vocabulary import command, stored

FIRST, SECOND, HELD_OUT = PAIRS[:100], PAIRS[100:180], PAIRS[180:185]
GREEK = [(source, target.lower().translate({97 + n: 945 + n for n in range(25)})) for source, target in PAIRS[:10]]
ONE_PAIR = "-s en -t de --vocab-size 150"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `lsaccel prepare` in a folder with some text, and returns what it says."""
    monkeypatch.chdir(tmp_path)
    for name, pairs in (("first", FIRST), ("second", SECOND), ("valid", HELD_OUT)):
        write(tmp_path / name, pairs)
    (tmp_path / "first.en-el.tsv").write_text(tabs(GREEK), encoding="utf-8")

    def run(flags, status=0):
        assert command("--destdir", "bin", *flags.split()) == status
        return capsys.readouterr().err

    return run


def swapped(pairs):
    return [pair[::-1] for pair in pairs]


def test_every_prefix_of_a_split_is_read(run, tmp_path):
    run(f"{ONE_PAIR} --trainpref first --trainpref second --validpref valid --validpref second")
    assert stored(tmp_path / "bin", "train") == FIRST + SECOND
    assert stored(tmp_path / "bin", "valid") == HELD_OUT + SECOND
    assert read_multilingual(tmp_path / "bin") is None


def test_a_weight_repeats_or_thins_its_corpus(run, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_PAIRS", 7)
    report = run(f"{ONE_PAIR} --trainpref first:0.25 --trainpref second:2.5 --workers 1")
    assert sorted(stored(tmp_path / "bin", "train")) == sorted(FIRST[::4] + SECOND * 2 + SECOND[::2])
    assert "train: 225 pairs after weighting" in report


def test_workers_and_chunks_do_not_change_the_folder(tmp_path, monkeypatch):
    pairs = [*FIRST, *SECOND, *HELD_OUT, *FIRST, ("", "Hund"), ("same", "same")]
    options = {"validpref": write(tmp_path / "valid", HELD_OUT), "clean": True}
    alone = prepared(tmp_path, pairs, "alone", workers=1, **options)
    monkeypatch.setattr(chunks, "_CHUNK_PAIRS", 13)
    assert contents(prepared(tmp_path, pairs, "shared", workers=3, **options)) == contents(alone)
    assert stored(alone, "train") == FIRST + SECOND


NOISE = [FIRST[0], FIRST[1], ("Berlin.", "Berlin."), ("Yes.", f"{SECOND[0][1]} " * 3 + "Ja."), *HELD_OUT[:3]]


@pytest.mark.parametrize("flag", ["", "--clean"])
def test_harmful_pairs_are_reported_and_dropped_on_request(run, tmp_path, flag):
    write(tmp_path / "noisy", [*NOISE, ("OK.", "In Ordnung.")])
    report = run(f"{ONE_PAIR} --trainpref first --trainpref noisy --testpref valid {flag}")
    assert (
        f"read 108 pairs; {'dropped' if flag else 'found'} 2 duplicates, 1 untranslated copies, "
        "1 with an extreme length ratio, 3 also in the validation or test set"
    ) in report
    assert "noisy.en, pair 3: 'Berlin.' -> 'Berlin.'" in report
    assert stored(tmp_path / "bin", "train") == [*FIRST, *([] if flag else NOISE), ("OK.", "In Ordnung.")]
    assert stored(tmp_path / "bin", "test") == HELD_OUT


def test_of_two_equal_pairs_the_one_with_more_weight_stays(run, tmp_path):
    write(tmp_path / "chosen", FIRST[:1])
    run(f"{ONE_PAIR} --trainpref first --trainpref chosen:3 --clean")
    assert stored(tmp_path / "bin", "train") == FIRST[1:] + FIRST[:1] * 3


def test_a_ratio_is_judged_against_the_usual_one_of_its_corpus(run, tmp_path):
    wordy = [(source, " ".join([target] * 4)) for source, target in FIRST]
    write(tmp_path / "wordy", [*wordy, (SECOND[0][0] * 3, SECOND[0][1])])
    run(f"{ONE_PAIR} --trainpref wordy --trainpref second --clean")
    assert stored(tmp_path / "bin", "train") == wordy + SECOND


def test_many_pairs_share_one_vocabulary(run, tmp_path):
    (tmp_path / "valid.el-en.tsv").write_text(tabs(swapped(GREEK[:2])), encoding="utf-8")
    run("--lang-pairs en-de,de-en,el-en --trainpref first --trainpref second --validpref valid --vocab-size 200")
    folder = tmp_path / "bin"
    assert stored(folder, "train", "en-de") == FIRST + SECOND
    assert stored(folder, "train", "de-en") == swapped(FIRST + SECOND)
    assert stored(folder, "train", "el-en") == swapped(GREEK)
    assert stored(folder, "valid", "el-en") == swapped(GREEK[:2])
    assert len({contents(folder)[f"dict.{language}.txt"] for language in ("de", "el", "en")}) == 1
    record = read_multilingual(folder)
    assert (record.langs, record.lang_pairs) == (["de", "el", "en"], ["en-de", "de-en", "el-en"])


@pytest.mark.parametrize("budget", [4000, 1_000_000])
def test_a_small_language_gets_a_large_share_of_the_sample(run, monkeypatch, budget):
    monkeypatch.setattr(sampling, "_SAMPLE_BYTES", budget)
    monkeypatch.setattr(sampling, "_BYTES_PER_PIECE", 1)
    with mock.patch("lsaccel.text.prepare.learn_vocabulary", wraps=learn_vocabulary) as learning:
        run("--lang-pairs en-de,en-el --trainpref first --trainpref second --vocab-size 200")

    def greek_over_german(sentences):
        sides = ({target for _, target in pairs} for pairs in (GREEK, PAIRS))
        greek, german = (sum(len(text.encode()) for text in sentences if text in side) for side in sides)
        return greek / german

    in_corpus = greek_over_german([target for _, target in GREEK + FIRST + SECOND])
    assert in_corpus < 0.12
    assert greek_over_german(learning.call_args.args[0]) == pytest.approx(in_corpus**0.2, rel=0.15)


@pytest.mark.parametrize(
    "flags", ["news", "news.de-en", "news.de-en.tsv", "news --columns 2,1", "news.de-en.tsv --columns 2,1"]
)
def test_a_name_gives_the_order_of_columns_without_a_header(run, tmp_path, flags):
    (tmp_path / "news.de-en.tsv").write_text(tabs(swapped(FIRST)), encoding="utf-8")
    run(f"{ONE_PAIR} --trainpref {flags}")
    assert stored(tmp_path / "bin", "train") == FIRST


def test_a_table_in_many_languages_serves_each_pair(run, tmp_path):
    rows = [{"el": el, "de": de, "en": en} for (en, de), (_, el) in zip(FIRST, GREEK, strict=False)]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("--lang-pairs en-de,el-en --trainpref all --vocab-size 100")
    assert stored(tmp_path / "bin", "train", "en-de") == FIRST[:10]
    assert stored(tmp_path / "bin", "train", "el-en") == swapped(GREEK)


def test_a_test_set_alone_takes_an_earlier_vocabulary(run, tmp_path):
    run(f"{ONE_PAIR} --trainpref first --testpref valid --destdir whole")
    run("-s en -t de --testpref valid --vocab-from whole")
    expected = {name: data for name, data in contents(tmp_path / "whole").items() if not name.startswith("train")}
    assert contents(tmp_path / "bin") == expected


def test_a_reused_vocabulary_keeps_the_ids_of_its_language_tags(run, tmp_path):
    run("--lang-pairs en-de --trainpref first --vocab-size 150 --destdir earlier")
    assert "el is new to the vocabulary" in run("-s el -t en --trainpref first --vocab-from earlier")
    record = read_multilingual(tmp_path / "bin")
    assert (record.langs, record.lang_pairs) == (["de", "en", "el"], ["el-en"])
    assert "calls deu de" in run("-s deu -t en --trainpref first --vocab-from earlier --destdir other", status=1)


@pytest.mark.parametrize("learning", ["--vocab-size 150", "--vocab-size 500", "--vocab-size 150 --normalization nfkc"])
def test_a_reserved_symbol_is_one_piece_in_later_text(run, tmp_path, learning):
    run(f"-s en -t de --trainpref first --reserve <BT>,<formal> {learning} --destdir earlier")
    tagged = [(f"<BT> {source}", target) for source, target in FIRST]
    write(tmp_path / "back", tagged)
    run("-s en -t de --trainpref back --vocab-from earlier --reserve <BT>")
    assert stored(tmp_path / "bin", "train") == tagged
    model, symbols = load_model(tmp_path / "bin/sentencepiece.model"), read_dictionary(tmp_path / "bin/dict.en.txt")
    assert [symbols[index] for index in model.encode("<BT><formal>")] == ["▁", "<BT>", "<formal>"]
    assert "has no piece <new>" in run(
        "-s en -t de --trainpref back --vocab-from earlier --reserve <new> --destdir x", 1
    )


def test_back_translations_are_never_targets(run, tmp_path):
    tagged = [(f"<BT> {source}", target) for source, target in SECOND]
    write(tmp_path / "back", tagged)
    report = run("--lang-pairs en-de,de-en --trainpref first --trainpref back --reserve <BT> --vocab-size 150")
    assert "not used for de-en" in report
    assert stored(tmp_path / "bin", "train", "en-de") == FIRST + tagged
    assert stored(tmp_path / "bin", "train", "de-en") == swapped(FIRST)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-s en --trainpref first", "give either --source-lang and --target-lang, or --lang-pairs"),
        ("-s en -t de --lang-pairs en-de --trainpref first", "give either"),
        ("--lang-pairs en_de --trainpref first", "'en_de' is not a language pair"),
        ("--lang-pairs en-de,en-fr --trainpref first", "no text for en-fr, such as first.en-fr.en"),
        ("--lang-pairs en-de,en-el --trainpref first --trainpref typo", "no text of these language pairs under typo"),
        ("--lang-pairs en-de,en-el --trainpref first --validpref valid", "no text for en-el, such as valid.en-el.en"),
        ("-s en -t de --testpref valid", "give --trainpref, or --vocab-from"),
        ("-s en -t de --testpref valid --vocab-from x --clean", "--clean is for training text"),
        ("-s en -t de --trainpref first --reserve <unk>", "<unk> cannot be reserved"),
        (f"{ONE_PAIR} --trainpref first --validpref first --clean", "is dropped by --clean"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(run, tmp_path, flags, message):
    assert message in run(flags, status=1)
    assert not (tmp_path / "bin").exists()
