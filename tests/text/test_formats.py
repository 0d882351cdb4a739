"""Parquet, TMX and the zip files of OPUS give the clean pairs."""

import gzip
import zipfile
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet
import pytest

from lsaccel.errors import UserError
from lsaccel.text.parallel import ParallelText
from tests.text.test_tables import PAIRS, tabs


def read(prefix, **options):
    return list(ParallelText.find(prefix, "en", "de", **options))


def write_parquet(folder, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "text.parquet", row_group_size=3)
    return folder / "text"


@pytest.mark.parametrize(
    "row",
    [
        lambda en, de: {"id": 1, "translation": {"de": de, "en": en}},
        lambda en, de: {"German": de, "score": 0.5, "English": en, "audio": b"\xff", "tags": ["a"]},
        lambda en, de: {"source_lang": "deu", "target_lang": "eng", "source": de, "target": en},
    ],
)
def test_parquet_is_read_flat_or_nested(tmp_path, row):
    assert read(write_parquet(tmp_path, [row(*pair) for pair in PAIRS])) == PAIRS


def test_parquet_with_other_names_nulls_numbers_or_damage(tmp_path):
    prefix = write_parquet(tmp_path, [{"a": "Ja\nja", "b": None, "c": 1}, {"a": "Nein", "b": "No", "c": 2}])
    assert read(prefix, columns=("b", "a")) == [("", "Ja ja"), ("No", "Nein")]
    with pytest.raises(UserError, match="which of 'a', 'b', 'c' are en and de"):
        read(prefix)
    with pytest.raises(UserError, match="row 1: 'c' is not text"):
        read(prefix, columns=("a", "c"))
    path = tmp_path / "text.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="damaged, cut short or not Parquet"):
        read(prefix)


def unit(*variants):
    segments = "".join(f'<tuv xml:lang="{code}"><note>A note</note><seg>{text}</seg></tuv>' for code, text in variants)
    return f'<tu><prop type="x">1</prop>{segments}</tu>\n'


def memory(units, encoding="utf-8"):
    text = f'<?xml version="1.0" encoding="{encoding}"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n'
    return f"{text}<tmx><header/><body>{''.join(units)}</body></tmx>".encode(encoding, "xmlcharrefreplace")


UNITS = [unit(("de-DE", escape(de)), ("fr", "Oui."), ("EN-US", escape(en))) for en, de in PAIRS]
MEMORIES = {
    "plain.tmx": memory(UNITS),
    "packed.tmx.gz": gzip.compress(memory(UNITS)),
    "wide.tmx": memory(UNITS, "utf-16"),
    "latin.tmx": memory(UNITS, "iso-8859-1"),
    "old.tmx": memory(UNITS).replace(b"xml:lang", b"lang"),
    "namespace.xml": memory(UNITS).replace(b"<tmx>", b'<tmx xmlns="http://www.lisa.org/tmx14">'),
}


@pytest.mark.parametrize("name", MEMORIES)
def test_each_translation_memory_gives_the_clean_pairs(tmp_path, name):
    (tmp_path / name).write_bytes(MEMORIES[name])
    assert read(tmp_path / name) == PAIRS


def test_formatting_codes_are_left_out_and_other_languages_counted(tmp_path, capsys):
    marked = "A <bpt>&lt;b&gt;</bpt>big<ept>&lt;/b&gt;</ept> <hi>cat</hi><ph>{1}</ph> &amp; dog"
    units = [unit(("en", marked), ("de", "Tiere")), unit(("en", "Yes"), ("fr", "Oui"))]
    (tmp_path / "text.tmx").write_bytes(memory(units))
    assert read(tmp_path / "text") == [("A big cat & dog", "Tiere")]
    assert "passed over 1 entries that lack one of en and de (en/fr)" in capsys.readouterr().err
    for content, message in ((memory(units[1:]), "no pair of en and de, only en/fr"), (memory(units)[:-9], "line 5")):
        (tmp_path / "text.tmx").write_bytes(content)
        with pytest.raises(UserError, match=message):
            read(tmp_path / "text")


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"README": "About it", "LICENSE": "Free", **members}.items():
            archive.writestr(name, content)
    return path


SIDES = {f"Books.de-en.{code}": tabs([pair[side]] for pair in PAIRS) for side, code in enumerate(("en", "de"))}


@pytest.mark.parametrize(
    "members",
    [
        {**SIDES, "Books.de-en.xml": "<cesAlign/>", "Books.de-en.ids": "1"},
        {**{f"books/{name}": text for name, text in SIDES.items()}, "__MACOSX/books/._Books.de-en.de": "\0"},
        {"books.tmx": memory(UNITS)},
    ],
)
def test_a_zip_file_is_read_in_place(tmp_path, members):
    assert read(write_zip(tmp_path / "de-en.txt.zip", members)) == read(tmp_path / "de-en") == PAIRS


def test_a_zip_file_with_two_corpora_or_damage_is_refused(tmp_path):
    path = write_zip(tmp_path / "text.zip", {**SIDES, "News.de-en.de": "Ja", "News.de-en.en": "Yes"})
    with pytest.raises(UserError, match="does not hold one file for each of en and de.*News.de-en.de"):
        read(path)
    whole = write_zip(path, SIDES).read_bytes()
    for content in (whole[:-30], whole.replace(b"The end", b"The and")):
        path.write_bytes(content)
        with pytest.raises(UserError, match="damaged or cut short"):
            read(path)
