"""Tables as people download them give the clean pairs, or an error that shows what could not be matched."""

import csv
import gzip
import io
import json

import pytest

from lsaccel.errors import UserError
from lsaccel.text.parallel import ParallelText
from lsaccel.text.reading import LONGEST_LINE, TOO_LONG

PAIRS = [
    ("Size does not count.", "Größe zählt nicht."),
    ('He said "no", twice.', "Er sagte nein, zweimal; leise."),
    ("A cat 😀", "Eine Katze 😀"),
    ("The end.", "Das Ende."),
]
SWAPPED = [pair[::-1] for pair in PAIRS]


def tabs(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def records(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in PAIRS)


def read(folder, suffix, text, languages=("en", "de"), **options):
    (folder / f"text.{suffix}").write_bytes(text.encode())
    return list(ParallelText.find(folder / "text", *languages, **options))


TABLES = {
    "plain.tsv": tabs(PAIRS),
    "windows.tsv": "\ufeff" + tabs(PAIRS).replace("\n", "\r\n") + "\t\r\n\r\n",
    "empty third column.tsv": tabs(PAIRS).replace("\n", "\t\n"),
    "quoted where needed.tsv": saved(PAIRS, delimiter="\t"),
    "all quoted.tsv": saved(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "titles.tsv": tabs([("My corpus", ""), (), ("Made:", "in May"), ("de", "en"), *SWAPPED]),
    "a title alone.tsv": tabs([("# My corpus",), *PAIRS]),
    "licences.tsv": tabs((*pair, f"CC BY, number {number}") for number, pair in enumerate(PAIRS)),
    "licences first.tsv": tabs([("Title", "", ""), *((f"CC BY, by {pair[0][0]}", *pair) for pair in PAIRS)]),
    "blank rows.tsv": tabs([PAIRS[0], ("", ""), (" ",), *PAIRS[1:]]),
    "tabs and line breaks in cells.tsv": saved(
        [(source.replace(" ", "\n", 1), target.replace(" ", "\t", 1)) for source, target in PAIRS], delimiter="\t"
    ),
    "ids.tsv": tabs((number, "eng", source, f"s-{number}", target) for number, (source, target) in enumerate(PAIRS)),
    "language codes.tsv": tabs(("deu", "eng", *pair) for pair in SWAPPED),
    "codes in either order.tsv": tabs([("deu", "eng", *SWAPPED[0]), *(("en", "de_Latn", *pair) for pair in PAIRS[1:])]),
    "codes beside sentences.tsv": tabs((7, "deu", de, 8, "eng", en) for en, de in PAIRS),
    "codes of other languages too.tsv": tabs([("fra", "eng", "Oui.", "Yes."), *(("deu", "eng", *p) for p in SWAPPED)]),
    "codes under a header.csv": saved([("src_lang", "tgt_lang", "src", "tgt"), *(("de", "en", *p) for p in SWAPPED)]),
    "codes.jsonl": records(lambda en, de: {"source_lang": "de", "source": de, "target_lang": "en", "target": en}),
    "three languages.tsv": tabs([("id", "fr", "de", "en"), *((1, "Oui.", *pair) for pair in SWAPPED)]),
    "two joined.tsv": tabs([("en", "de"), *PAIRS[:2], ("de", "en"), *SWAPPED[2:]]),
    "plain.csv": saved(PAIRS),
    "header.csv": saved([("", "German", "English"), *((0, *pair) for pair in SWAPPED)]),
    "semicolons.csv": saved(PAIRS, delimiter=";"),
    "semicolons with a header.csv": "sep=;\n" + saved([("de", "en"), *SWAPPED], delimiter=";"),
    "tabs.csv": tabs(PAIRS),
    "commas.tsv": saved([("en", "de"), *PAIRS]),
    "line breaks in cells.csv": saved([cell.replace(" ", "\n", 1) for cell in pair] for pair in PAIRS),
    "flat.jsonl": records(lambda en, de: {"id": 1, "de": de, "en": en}),
    "nested.jsonl": records(lambda en, de: {"translation": {"deu_Latn": de, "eng_Latn": en}, "tags": ["a"]}),
    "by language.jsonl": records(lambda en, de: {"de": {"text": de, "id": 1}, "en": {"text": en, "id": 2}}),
    "roles.json": records(lambda en, de: {"target": de, "source": en}),
    "lists.jsonl": records(lambda en, de: [en, de]) + "\n\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_each_table_gives_the_clean_pairs(tmp_path, name):
    assert read(tmp_path, name.rpartition(".")[2], TABLES[name]) == PAIRS


@pytest.mark.parametrize(
    "header",
    [
        *("DE|EN", "deu|eng", "ger|eng", "German|English", "Deutsch|Englisch", "de-DE|en-US", "deu_Latn|eng_Latn"),
        *("German (Germany)|English (US)", "text_de|text_en", "German sentence|English sentence", "target|source"),
        *("tgt|src", "Target text|Source text", "Target (de)|Source (en)", "translation.de|translation.en"),
    ],
)
@pytest.mark.parametrize("languages", [("en", "de"), ("eng_Latn", "German")])
def test_a_header_in_any_spelling_sets_the_order(tmp_path, header, languages):
    assert read(tmp_path, "tsv", tabs([header.split("|"), *SWAPPED]), languages) == PAIRS


def test_language_codes_are_never_the_sentences(tmp_path):
    text = tabs(("deu", "eng", *pair) for pair in SWAPPED)
    assert read(tmp_path, "tsv", text, ("de", "en")) == read(tmp_path, "tsv", text, ("source", "target")) == SWAPPED
    assert read(tmp_path, "tsv", "deu\teng\tJa.\tYes.\n") == [("Yes.", "Ja.")]
    assert read(tmp_path, "tsv", f"{text}deu?\teng.\tJa.\tYes.\n") == PAIRS
    with pytest.raises(UserError, match="cannot tell which of 'deu', 'eng'"):
        read(tmp_path, "tsv", tabs(("deu", "eng", source) for source, _ in PAIRS))
    with pytest.raises(UserError, match="has no pair of fr and en, only deu/eng"):
        read(tmp_path, "tsv", text, ("fr", "en"))


def test_varieties_of_one_language_are_told_apart(tmp_path):
    rows = tabs([("zh-TW", "en", "zh-CN"), ("貓", "cat", "猫")])
    assert read(tmp_path, "tsv", rows, ("zho_Hans", "zho_Hant")) == [("猫", "貓")]
    assert read(tmp_path, "tsv", rows, ("en", "zh")) == [("cat", "猫")]


@pytest.mark.parametrize(
    "first", ["Yes|Ja", "Hi|Hallo", "English|Englisch", "run|lauf", "Text|Text", "English is easy|Deutsch ist schwer"]
)
def test_a_short_first_pair_is_no_header(tmp_path, first):
    pairs = [tuple(first.split("|")), *PAIRS]
    assert read(tmp_path, "tsv", tabs(pairs)) == pairs


@pytest.mark.parametrize("header", ["fr|es", "French|English", "sentence1|sentence2", "input|output", "Vorlage|en"])
def test_a_header_that_cannot_be_matched_is_shown_and_can_be_named(tmp_path, header):
    first, second = header.split("|")
    rows = tabs([(first, second), *SWAPPED])
    with pytest.raises(UserError, match=f"line 1: cannot tell which of '{first}', '{second}' are en and de.*--columns"):
        read(tmp_path, "tsv", rows)
    assert read(tmp_path, "tsv", rows, columns=(second, first)) == PAIRS
    assert read(tmp_path, "tsv", rows, columns=("2", "1")) == [(second, first), *PAIRS]


def test_keys_can_be_named(tmp_path):
    text = records(lambda en, de: {"pair": {"left": en, "right": de}})
    with pytest.raises(UserError, match="which of 'pair.left', 'pair.right' are en and de"):
        read(tmp_path, "jsonl", text)
    assert read(tmp_path, "jsonl", text, columns=("left", "pair.right")) == PAIRS


def test_quotation_marks_that_belong_to_sentences_stay(tmp_path):
    assert read(tmp_path, "tsv", '"Hello."\t"Hallo."\nYes\tJa\n') == [('"Hello."', '"Hallo."'), ("Yes", "Ja")]
    assert read(tmp_path, "tsv", '"Hello\tHallo\nYou"\tDu\n') == [('"Hello', "Hallo"), ('You"', "Du")]


def test_a_pair_with_an_empty_side_keeps_its_place(tmp_path):
    pairs = [("a", ""), ("b", "c"), ("", "d")]
    assert read(tmp_path, "tsv", tabs(pairs)) == pairs


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("tsv", "a\tb\nno tab here\n", "line 2: expected 2 columns with a tab between them, but found 1"),
        ("tsv", "a\tb\na\tb\tc\n", "line 2: expected 2 columns.*found 3"),
        ("tsv", "One side, alone.\nAnd more, too.\n", "line 1: expected 2 columns with a tab"),
        ("tsv", "dog\tHund\tnoun\n", "line 1: cannot tell which of 'dog', 'Hund', 'noun'"),
        ("csv", "en,de\nYes, please,Ja\n", "line 2: expected 2 columns with a comma between them, but found 3"),
        ("csv", 'en,de\n"Yes,Ja\nNo,Nein\n', "line 2: a quoted cell does not end"),
        ("jsonl", '{"en": "a", "de": "b"}\n{"en": "a", "de"', "line 2 is not JSON"),
        ("jsonl", '{"en": "a", "de": "b"}\n{"en": "a"}\n', "line 2: 'de' is missing"),
        ("jsonl", '{"en": "a", "de": "\\ud800"}\n', "line 1: 'de' has half of a surrogate pair"),
        ("jsonl", '// made in May\n{"en": "a", "de": "b"}\n', "line 1 is not JSON"),
        ("json", '[\n{"en": "a", "de": "b"}\n]\n', "line 1 is not JSON.*one whole object on each line"),
    ],
)
def test_a_broken_row_is_named(tmp_path, suffix, text, message):
    with pytest.raises(UserError, match=rf"text\.{suffix}, {message}"):
        read(tmp_path, suffix, text)


@pytest.mark.parametrize("name", ["plain.tsv", "header.csv", "flat.jsonl"])
def test_a_row_above_the_limit_is_marked_for_dropping(tmp_path, name):
    text = TABLES[name] + "x" * (LONGEST_LINE + 1)
    assert read(tmp_path, name.rpartition(".")[2], text, skip_long=True) == [*PAIRS, (TOO_LONG, TOO_LONG)]


@pytest.mark.parametrize(
    ("name", "prefix", "table"),
    [("v1.2.tsv.gz", "v1.2", "plain.tsv"), ("a.txt", "a.txt", "flat.jsonl"), ("a.csv.gz", "a.csv.gz", "plain.csv")],
)
def test_a_table_is_found_by_prefix_or_by_name(tmp_path, name, prefix, table):
    (tmp_path / name).write_bytes(gzip.compress(TABLES[table].encode()))
    assert list(ParallelText.find(tmp_path / prefix, "en", "de")) == PAIRS
