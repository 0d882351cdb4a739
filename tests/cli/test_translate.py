"""`lsaccel translate`: raw lines in, as many raw lines out."""

import gzip
import re
import shutil

import pytest
import sacrebleu
import torch
from sentencepiece import SentencePieceProcessor

from lsaccel.text.prepare import prepare
from lsaccel.text.reading import read_lines
from tests.support.fairseq_runs import generate, load_checkpoint, run, train

ENGLISH = ["Today the dog sees a small house.", "My cats have found the old ball."]
GERMAN = ["Heute sieht der Hund ein kleines Haus.", "Meine Katzen haben den alten Ball gefunden."]


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def translate(*arguments, **options):
    return run("lsaccel", "translate", *arguments, **options)


def refusal(*arguments, **options):
    result = translate(*arguments, check=False, **options)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def trained(demo_run):
    return demo_run[1]


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained / "checkpoints" / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def stock_run(raw_corpus, tmp_path_factory):
    """A barely trained stock model with 60 positions, whose checkpoint records a relative data path."""
    folder = tmp_path_factory.mktemp("stock")
    prefixes = {f"{split}pref": raw_corpus / split for split in ("train", "valid", "test")}
    prepare(source_lang="en", target_lang="de", **prefixes, destdir=folder / "data/bin", vocab_size=200)
    train("data/bin", "out/checkpoints", "--max-source-positions", 60, "--max-target-positions", 60, cwd=folder)
    return folder


def edited(checkpoint, path, edit):
    state = load_checkpoint(checkpoint)
    edit(state["cfg"])
    torch.save(state, path)
    return path


def test_standard_input_keeps_blank_lines_and_order(trained):
    lines = ["", ENGLISH[0].replace(" ", "\u2028", 1), " \t", ENGLISH[1].replace(" ", "\r", 1), "", ""]
    result = translate(trained / "checkpoints", stdin=text(lines), env={"LC_ALL": "C"})
    assert result.stdout == text(["", GERMAN[0], "", GERMAN[1], "", ""])


def test_no_input_gives_no_output(checkpoint):
    assert translate(checkpoint).stdout == ""


@pytest.mark.parametrize("flags", [["--max-tokens", 1], ["--bf16", "--cpu"]])
def test_a_windows_file(checkpoint, tmp_path, flags):
    (tmp_path / "in.gz").write_bytes(gzip.compress("\r\n".join(ENGLISH).encode("utf-16")))
    assert translate(checkpoint, tmp_path / "in.gz", *flags).stdout == text(GERMAN)


def test_an_over_long_line_is_translated_in_parts(checkpoint, trained, tmp_path):
    pieces = SentencePieceProcessor(str(trained / "data-bin/sentencepiece.model"))
    room = max(map(len, pieces.encode(ENGLISH + GERMAN))) + 4

    def shorten(cfg):
        cfg["task"]["max_source_positions"] = room

    short = edited(checkpoint, tmp_path / "short.pt", shorten)
    result = translate(short, stdin=text([ENGLISH[1], " ".join(ENGLISH * 2), ENGLISH[0]]))
    assert result.stdout == text([GERMAN[1], " ".join(GERMAN * 2), GERMAN[0]])
    assert re.search("line 2 has .* in 4 parts", result.stderr)


def test_the_score_is_sacrebleus_and_stays_out_of_the_translations(checkpoint, tmp_path):
    references = [GERMAN[0], "Meine Katzen haben gestern den Ball gefunden."]
    (tmp_path / "ref").write_text(text([*references, "", ""]), encoding="utf-8-sig")
    for tokenize, flags in (("13a", []), ("char", ["--tokenize", "char", "--output", tmp_path / "out"])):
        metric = sacrebleu.BLEU(tokenize=tokenize)
        score = metric.corpus_score(GERMAN, [references])
        report = f"sacreBLEU signature: {metric.get_signature()}\n{score}\n"
        result = translate(checkpoint, "--reference", tmp_path / "ref", *flags, stdin=text(ENGLISH))
        if flags:
            assert (result.stdout, list(read_lines(tmp_path / "out"))) == (report, GERMAN)
        else:
            assert result.stdout == text(GERMAN)
            assert result.stderr.endswith(report)


def test_search_options_act_as_in_fairseq_generate(stock_run, raw_corpus):
    checkpoint = stock_run / "out/checkpoints/checkpoint_last.pt"
    pieces = SentencePieceProcessor(str(stock_run / "data/bin/sentencepiece.model"))
    outputs = []
    for flags in (["--beam", 1], ["--beam", 3, "--lenpen", 2]):
        stock = generate(stock_run / "data/bin", checkpoint, "--max-len-a", 2, "--max-len-b", 30, *flags).hypotheses
        result = translate(checkpoint, raw_corpus / "test.en", *flags)
        assert "model: left as stock (on a CPU" in result.stderr
        outputs.append(result.stdout.splitlines())
        expected = (pieces.decode_pieces(stock[index][1].split()) for index in range(5))
        assert outputs[-1] == [" ".join(line.split()) for line in expected]
    assert outputs[0] != outputs[1]


def test_the_vocabulary_is_found_after_a_move(checkpoint, trained, tmp_path):
    def forget(cfg):
        cfg["task"]["data"] = "/nowhere/data-bin"

    (tmp_path / "run/checkpoints").mkdir(parents=True)
    moved = edited(checkpoint, tmp_path / "run/checkpoints/moved.pt", forget)
    assert "/nowhere/data-bin, which is not there now. Pass that folder as --data" in refusal(moved)
    assert translate(moved, "--data", trained / "data-bin", stdin=ENGLISH[0]).stdout == text(GERMAN[:1])
    for place in (tmp_path / "run/data-bin", moved.parent):
        place.mkdir(exist_ok=True)
        for name in ("dict.en.txt", "dict.de.txt", "sentencepiece.model"):
            shutil.copy(trained / "data-bin" / name, place)
        result = translate(moved, stdin=ENGLISH[0])
        assert result.stdout == text(GERMAN[:1])
        assert f"vocabulary in {place}\n" in result.stderr


def test_a_separate_sentencepiece_model(checkpoint, trained, tmp_path):
    for language in ("en", "de"):
        shutil.copy(trained / f"data-bin/dict.{language}.txt", tmp_path)
    common = (checkpoint, "--data", tmp_path, "--sentencepiece-model")
    assert "has no sentencepiece.model" in refusal(*common[:-1])
    assert "is not a SentencePiece model" in refusal(*common, tmp_path / "dict.en.txt")
    (tmp_path / "greek.tsv").write_text(text(["αβγδεζηθικλμ\tνξοπρστυφχψω"] * 3), encoding="utf-8")
    prepare(source_lang="a", target_lang="b", trainpref=tmp_path / "greek", destdir=tmp_path / "greek", vocab_size=60)
    assert "does not match the dictionary" in refusal(*common, tmp_path / "greek/sentencepiece.model")
    assert translate(*common, trained / "data-bin/sentencepiece.model", stdin=ENGLISH[0]).stdout == text(GERMAN[:1])


def test_a_checkpoint_of_ones_own_model_needs_its_user_dir(checkpoint, tmp_path):
    def rename(cfg):
        cfg["model"]._name = cfg["model"].arch = "my_transformer"

    mine = edited(checkpoint, tmp_path / "mine.pt", rename)
    (tmp_path / "my_code").mkdir()
    (tmp_path / "my_code/__init__.py").write_text(
        "from fairseq.models import register_model_architecture\n"
        "print('chatter')\n"
        "register_model_architecture('transformer', 'my_transformer')(lambda args: None)\n"
    )
    assert "--user-dir" in refusal(mine)
    assert translate(mine, "--user-dir", tmp_path / "my_code", stdin=ENGLISH[0]).stdout == text(GERMAN[:1])


def test_mistakes_get_one_line(checkpoint, stock_run, tmp_path):
    (tmp_path / "two").write_text(text(ENGLISH))
    (tmp_path / "one").write_text(text(GERMAN[:1]))
    (tmp_path / "latin").write_bytes("fine\nGröße\n".encode("latin-1"))
    (tmp_path / "cut.pt").write_bytes(checkpoint.read_bytes()[:5000])
    torch.save({"weight": torch.zeros(1)}, tmp_path / "weights.pt")
    edited(checkpoint, tmp_path / "lm.pt", lambda cfg: cfg["task"].update(_name="language_modeling"))
    for arguments, message in [
        (["absent.pt"], "absent.pt does not exist"),
        (["."], "holds neither checkpoint_best.pt"),
        (["cut.pt"], "cut.pt: the file is truncated"),
        (["weights.pt"], "weights.pt is not a fairseq checkpoint"),
        (["lm.pt"], "--task language_modeling"),
        ([checkpoint, "absent"], "absent: No such file"),
        ([checkpoint, "latin"], "latin, line 2: 0xf6"),
        ([checkpoint, "two", "--reference", "one"], "two has 2 lines but one has 1"),
        ([checkpoint, "two", "--output", "./two"], "would overwrite"),
        ([checkpoint, "two", "--output", "absent/out"], "a folder that exists"),
        ([checkpoint, "two", "--tokenize", "char"], "needs --reference"),
        ([checkpoint, "--data", "."], "not a fairseq data folder"),
        ([checkpoint, "--data", stock_run / "data/bin"], "has one of 200"),
    ]:
        assert message in refusal(*arguments, cwd=tmp_path)
    assert (tmp_path / "two").read_text() == text(ENGLISH)
