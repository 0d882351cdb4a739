"""Files as people have them give the clean file's sentences; broken ones are named with their line."""

import bz2
import gzip
import io
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lsaccel.errors import UserError
from lsaccel.text.parallel import ParallelText
from lsaccel.text.reading import clean, read_lines, stream_lines

SENTENCES = ["Größe zählt nicht.", 'He said "no", twice.', "上一个问题 😀", "ਪੰਜਾਬੀ بالعربية", "The end."]
TEXT = "".join(f"{sentence}\n" for sentence in SENTENCES)
PAIRS = [(f"Line {number}.", sentence) for number, sentence in enumerate(SENTENCES)]

FORMS = {
    "clean": TEXT.encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip members": gzip.compress(TEXT[:9].encode()) + gzip.compress(TEXT[9:].encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "crlf twice": TEXT.replace("\n", "\r\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined boms": b"".join(f"{sentence}\n".encode("utf-8-sig") for sentence in SENTENCES),
    "gzip of utf-16 with crlf": gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")),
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


def table(folder, text):
    (folder / "text.tsv").write_bytes(text.encode())
    return list(ParallelText.find(folder / "text", "en", "de"))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_pairs(tmp_path, form):
    assert two_files(tmp_path, "".join(f"{source}\n" for source, _ in PAIRS).encode(), FORMS[form]) == PAIRS


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    lines=st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\n\ufeff")), min_size=1),
    encoding=st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]),
    buffer_size=st.integers(4, 9),
)
def test_any_text_survives_any_block_boundary(lines, encoding, buffer_size):
    class Trickle(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:buffer_size])

    stream = io.BufferedReader(Trickle("".join(f"{line}\r\n" for line in lines).encode(encoding)))
    assert list(map(clean, stream_lines(stream, "pipe"))) == list(map(clean, lines))


def test_a_long_file_with_only_carriage_returns(tmp_path):
    (tmp_path / "mac").write_bytes(b"one sentence\r" * 100_000)
    assert list(read_lines(tmp_path / "mac")) == ["one sentence"] * 100_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n" * 30_000 + "Größe\n".encode("latin-1"), r"line 30001: 0xf6 is not valid UTF-8.*iconv"),
        (b"fine\n" + "ö".encode()[:1], "line 2: 0xc3"),
        ("fine\nfine\n".encode("utf-16") + b"\x00\xdc", "line 3: 0x00 0xdc is not valid UTF-16"),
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


def spreadsheet_cell(text, always):
    return '"' + text.replace('"', '""') + '"' if always or '"' in text else text


ROWS = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
TABLES = {
    "plain": ROWS,
    "windows": "\ufeff" + ROWS.replace("\n", "\r\n") + "\t\r\n\r\n",
    "empty third column": ROWS.replace("\n", "\t\n"),
    "header": f"EN\tDE\n{ROWS}",
    "header that swaps the columns": "de\ten\n" + "".join(f"{target}\t{source}\n" for source, target in PAIRS),
    **{
        name: "".join("\t".join(spreadsheet_cell(cell, always) for cell in pair) + "\n" for pair in PAIRS)
        for name, always in (("quoted where needed", False), ("all quoted", True))
    },
}


@pytest.mark.parametrize("form", TABLES)
def test_each_table_gives_the_clean_pairs(tmp_path, form):
    assert table(tmp_path, TABLES[form]) == PAIRS


def test_quotation_marks_that_belong_to_sentences_stay(tmp_path):
    assert table(tmp_path, '"Hello."\t"Hallo."\nYes\tJa\n') == [('"Hello."', '"Hallo."'), ("Yes", "Ja")]
    assert table(tmp_path, '"Hello\tHallo\nYou"\tDu\n') == [('"Hello', "Hallo"), ('You"', "Du")]


@pytest.mark.parametrize(("row", "found"), [("no tab here", 1), ("a\tb\tc", 3)])
def test_a_row_without_two_columns_is_named(tmp_path, row, found):
    with pytest.raises(UserError, match=rf"text\.tsv, line 2: expected two columns.*found {found}"):
        table(tmp_path, f"a\tb\n{row}\n")


@pytest.mark.parametrize(("name", "prefix"), [("v1.2.tsv.gz", "v1.2"), ("pairs.txt", "pairs.txt")])
def test_a_table_is_found_by_prefix_or_by_name(tmp_path, name, prefix):
    (tmp_path / name).write_bytes(gzip.compress(ROWS.encode()))
    assert list(ParallelText.find(tmp_path / prefix, "en", "de")) == PAIRS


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
