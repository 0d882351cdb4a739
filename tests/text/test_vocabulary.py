"""Text comes back as it went in, and a vocabulary can be used again."""

import re
import shutil

import pytest
from sentencepiece import SentencePieceProcessor

from lsaccel.cli.main import main
from lsaccel.errors import UserError
from lsaccel.scoring import Scorer
from lsaccel.text.pieces import UNK, Tokenizer, load_model, read_dictionary
from lsaccel.text.reading import LONGEST_LINE
from tests.text.test_prepare import PAIRS, contents, prepared, write

AWKWARD = [
    ("Really？（ﬁne）① x² …", "好，对：是吗？（不）！"),
    ("a <unk> and <s> </s> <pad> <0x41>", "▁ bar▁bar ▅ \u200b\u200d \ufffd"),
]
UNSEEN = [("Ω 😀 é", "龘 ▁ ＠")]


def stored(folder, split, pair="en-de"):
    """The split's pairs, read back through fairseq's own classes."""
    from fairseq.data import Dictionary
    from fairseq.data.indexed_dataset import MMapIndexedDataset

    sides = []
    for language in pair.split("-"):
        symbols = Dictionary.load(str(folder / f"dict.{language}.txt")).symbols
        tokenizer = Tokenizer(load_model(folder / "sentencepiece.model"), symbols)
        dataset = MMapIndexedDataset(str(folder / f"{split}.{pair}.{language}"))
        sides.append([tokenizer.decode(ids.tolist()) for ids in dataset])
    return list(zip(*sides, strict=True))


@pytest.mark.parametrize("size", [150, 600])
def test_every_training_sentence_comes_back(tmp_path, size):
    assert stored(prepared(tmp_path, PAIRS + AWKWARD, vocab_size=size), "train") == PAIRS + AWKWARD


def test_unseen_characters_come_back_where_there_is_room_and_are_counted_elsewhere(tmp_path, capsys):
    valid = write(tmp_path / "valid", UNSEEN + AWKWARD)
    assert stored(prepared(tmp_path, validpref=valid, vocab_size=500), "valid") == UNSEEN + AWKWARD
    assert "valid: 3 pairs; unknown pieces: en 0%, de 0%" in capsys.readouterr().err
    valid = write(tmp_path / "valid", [("Ω", PAIRS[0][1])])
    for name, options in (("small", {}), ("off", {"vocab_size": 500, "byte_fallback": False})):
        prepared(tmp_path, validpref=valid, name=name, **options)
        report = capsys.readouterr().err
        assert "valid: 1 pairs; unknown pieces: en 50% (1 of 2), de 0%" in report
        assert ("no room for byte pieces" in report) == (name == "small")


def test_nfkc_is_an_option(tmp_path):
    folder = prepared(tmp_path, [*PAIRS, ("ﬁne", "好，吗？")], normalization="nfkc")
    assert stored(folder, "train")[-1] == ("fine", "好,吗?")


def test_a_small_size_never_changes_the_text_unasked(tmp_path):
    with pytest.raises(UserError, match="the characters alone need 21"):
        prepared(tmp_path, [("abcdefgh", "ａｂｃｄｅｆｇｈ")], vocab_size=14)


def test_the_size_that_a_tiny_text_allows_works(tmp_path):
    with pytest.raises(UserError) as refusal:
        prepared(tmp_path, PAIRS[:1], vocab_size=8000)
    size = int(str(refusal.value).split()[-3])
    assert len(load_model(prepared(tmp_path, PAIRS[:1], vocab_size=size) / "sentencepiece.model")) == size


def test_a_line_above_the_limit_is_counted_in_training_data_and_refused_elsewhere(tmp_path, capsys):
    pairs = [*PAIRS[:100], ("x" * (LONGEST_LINE + 1), "Hund"), *PAIRS[100:]]
    assert stored(prepared(tmp_path, pairs), "train") == PAIRS
    assert "dropped 0 with an empty side and 1 longer" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"train\.en, line 101 is longer than the limit"):
        prepared(tmp_path, pairs, name="again", validpref=tmp_path / "train")


def command(*words):
    return main(["prepare", *map(str, words)])


def test_a_vocabulary_is_reused_in_either_direction_and_under_other_names(tmp_path):
    first = prepared(tmp_path, vocab_size=500)
    text = write(tmp_path / "new", UNSEEN + PAIRS[:3])
    again = tmp_path / "again"
    assert command("-s", "deu", "-t", "eng", "--trainpref", text, "--vocab-from", first, "--destdir", again) == 0
    assert stored(again, "train", "deu-eng") == [pair[::-1] for pair in UNSEEN + PAIRS[:3]]
    for new, old in (("sentencepiece.model",) * 2, ("dict.deu.txt", "dict.de.txt"), ("dict.eng.txt", "dict.en.txt")):
        assert contents(again)[new] == contents(first)[old]
    assert contents(prepared(tmp_path, name="same", vocab_from=first)) == contents(first)


def test_dictionaries_in_an_order_of_their_own_keep_their_ids(tmp_path):
    first = prepared(tmp_path)
    entries = (first / "dict.de.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    (first / "dict.de.txt").write_text("".join([*entries[::-1], "madeupword0000 0\n"]), encoding="utf-8")
    assert stored(prepared(tmp_path, name="again", vocab_from=first), "train") == PAIRS
    tokenizer = Tokenizer(
        SentencePieceProcessor(str(first / "sentencepiece.model")), read_dictionary(first / "dict.de.txt")
    )
    assert tokenizer.encode(["Ω"])[0][-1] == UNK
    (tmp_path / "train.fr").write_text("chien\n" * len(PAIRS))
    with pytest.raises(UserError, match="no dictionary for fr, only for de and en"):
        prepared(tmp_path, name="french", vocab_from=first, target_lang="fr")


def test_mistakes_with_a_reused_vocabulary(tmp_path, capsys):
    first = prepared(tmp_path)
    mixed = prepared(tmp_path, [(source.upper(), target) for source, target in PAIRS], name="mixed")
    shutil.copy(first / "sentencepiece.model", mixed)
    for flags, message in [
        (["--vocab-from", first, "--vocab-size", 150], "--vocab-size is for learning a vocabulary"),
        (["--vocab-from", tmp_path], "has no sentencepiece.model"),
        (["--vocab-from", mixed], "does not match the dictionary"),
        (["--columns", "1,2"], "--columns is for tables"),
    ]:
        assert (
            command("-s", "en", "-t", "de", "--trainpref", tmp_path / "train", "--destdir", tmp_path / "x", *flags) == 1
        )
        assert message in capsys.readouterr().err
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    "language", ["zh", "zh-CN", "zh_TW", "zho", "chi", "zho_Hans", "cmn_Hant", "Chinese", "yue_Hant"]
)
def test_every_spelling_of_chinese_gets_its_tokenizer(language):
    report = Scorer(language).report(["我们今天在家看书。"], ["我们明天在家看书。"])
    assert re.fullmatch(r"chrF2 = .*\n.*\|tok:zh\|.*\nBLEU = 66\.06 .*", report)
