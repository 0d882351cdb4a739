"""Files as people have them give the clean file's sentences; broken ones are named with their line."""

import bz2
import gzip
import itertools
import lzma
import os
import struct
import tracemalloc
import unicodedata
from unittest import mock

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lsaccel.errors import UserError
from lsaccel.text import reading
from lsaccel.text.parallel import ParallelText
from lsaccel.text.reading import LONGEST_LINE, TOO_LONG, clean, read_lines

SENTENCES = ["Größe zählt nicht.", 'He said "no", twice.', "上一个问题 😀", "ਪੰਜਾਬੀ بالعربية", "The end."]
TEXT = "".join(f"{sentence}\n" for sentence in SENTENCES)
PAIRS = [(f"Line {number}.", sentence) for number, sentence in enumerate(SENTENCES)]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def pzstd(content):
    """pzstd puts each frame's size in a skippable frame before it."""
    return struct.pack("<III", 0x184D2A50, 4, len(zstd(content))) + zstd(content)


COMPRESSORS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstd, "pzstd": pzstd}

FORMS = {
    "clean": TEXT.encode(),
    **{name: compress(TEXT.encode()) for name, compress in COMPRESSORS.items()},
    **{
        f"{name} of two streams": compress(TEXT.encode()[:3]) + compress(TEXT.encode()[3:])
        for name, compress in COMPRESSORS.items()
    },
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "crlf twice": TEXT.replace("\n", "\r\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "cr in utf-16": TEXT.replace("\n", "\r").encode("utf-16"),
    "bom": TEXT.encode("utf-8-sig"),
    "joined boms": b"".join(f"{sentence}\n".encode("utf-8-sig") for sentence in SENTENCES),
    "gzip of utf-16 with crlf": gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")),
    "nfd": unicodedata.normalize("NFD", TEXT).encode(),
    "no final newline": TEXT.rstrip().encode(),
    "blank lines at the end": f"{TEXT}\n \t\n\r\n".encode(),
    "ctrl-z": f"{TEXT}\x1a".encode(),
    "padded": TEXT.replace("\n", " \t\n ").encode(),
    **{f"{name} inside": TEXT.replace(" ", name).encode() for name in "\u2028\u2029\r\x85\x0b\x0c\x1c\xa0\t"},
    "nul inside": TEXT.replace(" ", "\0", 1).encode(),
    **{
        f"{encoding}{' with bom' * len(mark)}": (mark + TEXT).encode(encoding)
        for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for mark in ("\ufeff", "")
    },
}


def two_files(folder, source, target):
    (folder / "text.en").write_bytes(source)
    (folder / "text.de").write_bytes(target)
    return list(ParallelText.find(folder / "text", "en", "de"))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_pairs(tmp_path, form):
    assert two_files(tmp_path, "".join(f"{source}\n" for source, _ in PAIRS).encode(), FORMS[form]) == PAIRS


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    lines=st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\n\ufeff")), min_size=1),
    encoding=st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_text_is_read_back(tmp_path_factory, lines, encoding):
    path = tmp_path_factory.getbasetemp() / "any-text"
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode(encoding))
    assert list(map(clean, read_lines(path))) == list(map(clean, lines))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("shift", range(4))
def test_detection_survives_a_character_cut_by_the_first_block(tmp_path, encoding, shift):
    lines = ["a\0" + "a" * shift, *["😀问题" * 20] * 500]
    (tmp_path / "text").write_bytes("\n".join(lines).encode(encoding))
    assert list(read_lines(tmp_path / "text")) == lines


@pytest.mark.parametrize("kind", ["pipe", "terminal"])
def test_lines_are_given_while_their_writer_waits(kind):
    reading_end, writing_end = os.pipe() if kind == "pipe" else os.openpty()[::-1]
    lines = ["Größe"] * (2000 if kind == "pipe" else 1)
    with open(reading_end, "rb") as reader, open(writing_end, "wb", buffering=0) as writer:
        writer.write("".join(f"{line}\n" for line in lines).encode())
        assert list(itertools.islice(reading.stream_lines(reader, kind), len(lines))) == lines


def test_compression_goes_by_content(tmp_path):
    for content in (FORMS["zstd"], TEXT.encode(), FORMS["xz"]):
        (tmp_path / "text.gz").write_bytes(content)
        assert list(read_lines(tmp_path / "text.gz")) == SENTENCES


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize("damage", ["signature", "start", "cut", "cut in the signature"])
def test_damage_in_a_later_stream_is_an_error(tmp_path, name, damage):
    whole = COMPRESSORS[name](TEXT.encode() * 50)
    second = {
        "signature": b"?" + whole[1:],
        "start": whole[:4] + b"\xff" * 16 + whole[20:],
        "cut": whole[:-3],
        "cut in the signature": whole[:2],
    }
    (tmp_path / "text").write_bytes(whole + second[damage])
    with pytest.raises(UserError, match="text is damaged or cut short"):
        list(read_lines(tmp_path / "text"))


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("windows-1252", "Größe – 5 €"),
        ("gb18030", "上一个问题，好吗？"),
        ("shift_jis", "猫が好きです。"),
        ("koi8-r", "Мы любим кошек."),
    ],
)
def test_a_named_encoding_is_for_the_files_that_are_not_unicode(tmp_path, encoding, line):
    for actual in (encoding, "utf-8", "utf-16"):
        (tmp_path / "text").write_bytes(f"{line}\n{line}\n".encode(actual))
        assert list(read_lines(tmp_path / "text", encoding)) == [line, line]


def test_a_line_above_the_limit_is_refused_at_once_or_skipped_in_flat_memory(tmp_path):
    huge = gzip.compress(b"x" * LONGEST_LINE, 1)
    (tmp_path / "text").write_bytes(gzip.compress(b"before\n") + huge * 12 + gzip.compress(b"\nafter\n"))
    tracemalloc.start()
    try:
        assert list(read_lines(tmp_path / "text", skip_long=True)) == ["before", TOO_LONG, "after"]
        assert tracemalloc.get_traced_memory()[1] < 3 * LONGEST_LINE
    finally:
        tracemalloc.stop()
    (tmp_path / "text").write_bytes(gzip.compress(b"before\n") + huge * 2 + b"damage that is never reached")
    with pytest.raises(UserError, match="line 2 is longer than the limit of 4,000,000 characters"):
        list(read_lines(tmp_path / "text"))
    (tmp_path / "text").write_bytes(huge)
    assert list(map(len, read_lines(tmp_path / "text"))) == [LONGEST_LINE]


def test_a_long_line_is_composed_but_never_a_long_run_of_marks_at_once():
    assert clean(unicodedata.normalize("NFD", "Größe한글" * 500)) == "Größe한글" * 500
    with mock.patch.object(unicodedata, "normalize", wraps=unicodedata.normalize) as composing:
        assert len(clean("q" + "\u0301\u0323" * 1000)) == 2001
    assert max(len(call.args[1]) for call in composing.call_args_list) <= 64


def test_a_long_file_with_only_carriage_returns(tmp_path):
    (tmp_path / "mac").write_bytes(b"one sentence\r" * 100_000)
    assert list(read_lines(tmp_path / "mac")) == ["one sentence"] * 100_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n" * 30_000 + "Größe\n".encode("latin-1"), r"line 30001: 0xf6 is not valid UTF-8.*--encoding"),
        (b"fine\n" + "ö".encode()[:1], "line 2: 0xc3"),
        (("fine\n" * 9000).encode("utf-16") + b"\x00\xdc", "line 9001: 0x00 0xdc is not valid UTF-16"),
        (gzip.compress(TEXT.encode())[:-12], "damaged or cut short"),
        (gzip.compress(TEXT.encode())[:-8] + bytes(8), "damaged or cut short"),
        (lzma.compress(TEXT.encode())[:-12], "damaged or cut short"),
        (b"PK\x03\x04 and so on", "zip archive"),
    ],
    ids=["latin-1", "cut character", "lone surrogate", "cut gzip", "bad checksum", "cut xz", "zip"],
)
def test_unreadable_files_are_named(tmp_path, content, message):
    (tmp_path / "broken").write_bytes(content)
    with pytest.raises(UserError, match=f"broken.*{message}"):
        list(read_lines(tmp_path / "broken"))


@pytest.mark.parametrize(("source", "target"), [(b"a\nb\nc\n", b"x\ny\n"), (b"a\nb\nc", b"x\ny\n\n\n")])
def test_unequal_counts_name_both_files_and_counts(tmp_path, source, target):
    with pytest.raises(UserError, match=r"text\.en has 3 lines but .*text\.de has 2"):
        two_files(tmp_path, source, target)


def test_blank_lines_inside_keep_their_place(tmp_path):
    pairs = two_files(tmp_path, b"a\n\n\nd\n\n", b"w\n\ny\nz\nlast\n")
    assert pairs == [("a", "w"), ("", ""), ("", "y"), ("d", "z"), ("", "last")]


def test_files_are_found_under_another_spelling_of_their_language(tmp_path):
    for name, line in (("text.eng_Latn", "a"), ("text.zh-CN.gz", "b"), ("text.zh-TW", "c")):
        (tmp_path / name).write_text(line)
    assert list(ParallelText.find(tmp_path / "text", "en", "zho_Hans")) == [("a", "b")]
    assert list(ParallelText.find(tmp_path / "text", "zh_Hant", "English")) == [("c", "a")]


def test_missing_files_are_named(tmp_path):
    with pytest.raises(UserError, match=r"neither .*text\.en with .*text\.de, nor .*text\.tsv"):
        ParallelText.find(tmp_path / "text", "en", "de")
    (tmp_path / "text.en").touch()
    with pytest.raises(UserError, match=r"not its other side, .*text\.de"):
        ParallelText.find(tmp_path / "text", "en", "de")
    (tmp_path / "text.de.gz").touch()
    for side in ("text.en", "text.de.gz"):
        with pytest.raises(UserError, match=r"Give their prefix, .*text$"):
            ParallelText.find(tmp_path / side, "en", "de")
