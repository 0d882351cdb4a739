"""`lsaccel translate`: raw lines in, as many raw lines out."""

import gzip
import math
import re
import shutil
import unicodedata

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


def rows(output):
    return [(int(number), float(score), line) for number, score, line in re.findall("(.*)\t(.*)\t(.*)", output)]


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
    references = [GERMAN[0], "Meine Katzen haben gestern die Bälle gefunden."]
    (tmp_path / "ref").write_text(unicodedata.normalize("NFD", text([*references, "", ""])), encoding="utf-8-sig")
    for tokenize, flags in (("13a", []), ("char", ["--tokenize", "char", "--output", tmp_path / "out"])):
        metric = sacrebleu.BLEU(tokenize=tokenize)
        score = metric.corpus_score(GERMAN, [references])
        chrf = sacrebleu.CHRF()
        report = f"{chrf.corpus_score(GERMAN, [references])} ({chrf.get_signature()})\n"
        report += f"sacreBLEU signature: {metric.get_signature()}\n{score}\n"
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
        stock = generate(
            stock_run / "data/bin", checkpoint, "--max-len-a", 2, "--max-len-b", 30, "--batch-size", 1, *flags
        ).hypotheses
        result = translate(checkpoint, raw_corpus / "test.en", *flags)
        assert "model: left as stock (on a CPU" in result.stderr
        outputs.append(result.stdout.splitlines())
        expected = (pieces.decode_pieces(stock[index][1].split()) for index in range(5))
        assert outputs[-1] == [" ".join(line.split()) for line in expected]
    assert outputs[0] != outputs[1]


def test_a_translation_does_not_depend_on_its_neighbours(stock_run):
    """With the end mark made unlikely, each translation runs to its own cap."""
    model, lines = stock_run / "out/checkpoints", ["dog", "The dog sees a ball.", "a b"]
    prelude = (
        "from fairseq.sequence_generator import EnsembleModel as Model\n"
        "forward = Model.forward_decoder\n"
        "def without_end(*args):\n"
        "    scores, attention = forward(*args)\n"
        "    scores[:, 2] -= 50\n"
        "    return scores, attention\n"
        "Model.forward_decoder = without_end"
    )
    together, alone = (
        translate(model, "--nbest", 1, "--max-tokens", size, stdin=text(lines), prelude=prelude).stdout
        for size in (4096, 1)
    )
    assert [row[2] for row in rows(together)] == [row[2] for row in rows(alone)]
    assert [row[1] for row in rows(together)] == pytest.approx([row[1] for row in rows(alone)], abs=2e-4)
    assert len({len(row[2]) for row in rows(together)}) == 3


def test_sampling_follows_its_seed_and_its_limits(stock_run):
    def translations(*flags):
        return translate(stock_run / "out/checkpoints", *flags, stdin=text(ENGLISH)).stdout

    drawn = translations("--temperature", 0.8, "--seed", 2, "--nbest", 6)
    assert [row[0] for row in rows(drawn)] == [1] * 6 + [2] * 6 and len({row[2] for row in rows(drawn)}) == 12
    assert drawn == translations("--temperature", 0.8, "--seed", 2, "--nbest", 6)
    assert drawn != translations("--temperature", 0.8, "--nbest", 6)
    assert translations("--top-k", 1) == translations("--top-p", 0.001) == translations("--beam", 1)


def test_an_ensemble_and_its_n_best_are_fairseq_generates(stock_run, raw_corpus, tmp_path):
    first, second = stock_run / "out/checkpoints/checkpoint_last.pt", tmp_path / "second.pt"
    state = load_checkpoint(first)
    state["model"]["decoder.layers.0.fc2.weight"] *= -3
    torch.save(state, second)
    search = ("--beam", 3, "--nbest", 2)
    caps = ("--max-len-a", 2, "--max-len-b", 30, "--batch-size", 1)
    stock = generate(stock_run / "data/bin", f"{first}:{second}", *caps, *search).stdout
    pieces = SentencePieceProcessor(str(stock_run / "data/bin/sentencepiece.model"))
    expected = [
        (int(index) + 1, pytest.approx(float(score), abs=1e-3), " ".join(pieces.decode_pieces(tokens.split()).split()))
        for index, score, tokens in sorted(re.findall(r"^H-(\d+)\t(\S+)\t(.*)", stock, re.M), key=lambda row: row[0])
    ]
    source = (raw_corpus / "test.en").read_text() + "\n"
    assert len(expected) == 10
    assert rows(translate(f"{first}:{second}", *search, stdin=source).stdout) == [*expected, (6, 0, "")]


@pytest.mark.parametrize("piped", [False, True])
def test_lines_keep_their_order_and_numbers_across_buffers(checkpoint, piped):
    prelude = "import lsaccel.cli.translate as command; command._FILE_BUFFER = command._PIPE_BUFFER = 2\n"
    if piped:
        prelude += "import os; r, w = os.pipe(); os.write(w, os.read(0, 9999)); os.close(w); os.dup2(r, 0)\n"
        prelude += "sys.stdin = open(0)"
    result = translate(checkpoint, "--nbest", 1, stdin=text([*ENGLISH, "", "", *ENGLISH[::-1], ""]), prelude=prelude)
    expected = [*GERMAN, "", "", *GERMAN[::-1], ""]
    assert [(number, line) for number, _, line in rows(result.stdout)] == list(enumerate(expected, start=1))


def test_the_old_output_stays_until_the_new_one_is_whole(checkpoint, tmp_path):
    (output := tmp_path / "news.pt").write_text("Uma tradução antiga.\n")
    output.chmod(0o640)
    prelude = (
        "import os, signal, lsaccel.cli.translate as command\n"
        "command._format = lambda *_: os.kill(os.getpid(), signal.SIGTERM) or []"
    )
    assert translate(checkpoint, "-o", output, stdin=ENGLISH[0], prelude=prelude, check=False).returncode == 143
    assert (list(tmp_path.iterdir()), output.read_text()) == ([output], "Uma tradução antiga.\n")
    translate(checkpoint, "-o", output, stdin=ENGLISH[0])
    assert (output.read_text(), output.stat().st_mode & 0o777) == (text(GERMAN[:1]), 0o640)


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
    assert "trained with the SentencePiece model" in refusal(*common, tmp_path / "greek/sentencepiece.model")
    assert translate(*common, trained / "data-bin/sentencepiece.model", stdin=ENGLISH[0]).stdout == text(GERMAN[:1])


def test_another_vocabulary_of_the_same_size_is_refused_unless_it_is_meant(checkpoint, trained, tmp_path):
    other = tmp_path / "other"
    prepare(source_lang="en", target_lang="de", trainpref=trained / "text/test", destdir=other, vocab_size=640)
    message = refusal(checkpoint, "--data", other)
    assert str(trained / "data-bin/dict.en.txt") in message and str(other / "dict.en.txt") in message
    meant = translate(checkpoint, "--data", other, "--allow-other-vocabulary", "--beam", 1, stdin=ENGLISH[0])
    assert meant.stdout.count("\n") == 1 and meant.stdout != text(GERMAN[:1])


def test_a_dictionary_that_has_grown_and_an_exported_folder(checkpoint, trained, tmp_path):
    run("lsaccel", "export", checkpoint, tmp_path / "model", "--folder")
    folder = (tmp_path / "model").rename(tmp_path / "handed on")
    assert translate(folder, stdin=ENGLISH[0]).stdout == text(GERMAN[:1])
    for path in folder.glob("dict.*.txt"):
        path.write_bytes(path.read_bytes() + b"@medical 0\n")
    assert translate(f"{folder}:{checkpoint}", stdin=ENGLISH[0]).stdout == text(GERMAN[:1])


def test_a_checkpoint_that_records_nothing_with_its_vocabulary_beside_it(stock_run, trained, tmp_path):
    for pattern in ("data/bin/dict.*", "data/bin/*.model", "out/checkpoints/*last.pt"):
        for path in stock_run.glob(pattern):
            shutil.copy(path, tmp_path)
    expected = translate(tmp_path, "--beam", 1, stdin=ENGLISH[0], cwd=stock_run).stdout  # the training data says
    assert "Give the direction with --source-lang" in refusal(tmp_path)
    assert translate(tmp_path, "--beam", 1, "-t", "German", stdin=ENGLISH[0]).stdout == expected
    upper = tmp_path / "upper.tsv"
    upper.write_text("".join(f"{line.title()}\t{line.upper()}\n" for line in read_lines(trained / "text/test.en")))
    prepare(source_lang="en", target_lang="de", trainpref=upper, destdir=tmp_path / "upper", vocab_size=200)
    shutil.copy(tmp_path / "upper/sentencepiece.model", tmp_path)
    assert "does not match the dictionary" in refusal(tmp_path, "-s", "en")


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
    (tmp_path / "run").mkdir()
    shutil.copy(checkpoint, tmp_path / "run/checkpoint_best.pt")
    for name, value in (("nan.pt", math.nan), ("huge.pt", 1e6)):
        state = load_checkpoint(checkpoint)
        state["model"]["decoder.layers.0.fc1.weight"][0] = value
        torch.save(state, tmp_path / name)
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
        ([".", "two", "--nbest", 6], "Pass --beam 6"),
        ([checkpoint, "two", "--lenpen", 1000], "--lenpen must be a number from -12 to 12"),
        ([".", "two", "--top-k", 3, "--beam", 2], "sampling uses no beam"),
        ([".", "two", "--seed", 3], "--seed is for sampling"),
        ([f"{checkpoint}:absent.pt"], "absent.pt does not exist"),
        ([f"{checkpoint}:{stock_run}/out/checkpoints"], "has a vocabulary of 200"),
        (["nan.pt"], "nan.pt has NaN or infinity in decoder.layers.0.fc1.weight"),
        (["huge.pt", "two", "--fp16"], "overflow in fp16"),
        ([checkpoint, "-s", "German"], "translates en to de, not German to de"),
        ([checkpoint, "two", "--reference", "two", "--tokenize", "moses"], "Choose from none, zh"),
        (["run", "two", "--output", "run/checkpoint_best.pt"], "would overwrite one of the inputs"),
        ([checkpoint, "two", "--output", "run/checkpoint_best.pt"], "would overwrite a model"),
        ([checkpoint, "two", "--output", "absent/out"], "a folder that exists"),
        ([checkpoint, "two", "--tokenize", "char"], "needs --reference"),
        ([checkpoint, "--data", "."], "not a fairseq data folder"),
        ([checkpoint, "--data", stock_run / "data/bin"], "has one of 200"),
    ]:
        assert message in refusal(*arguments, cwd=tmp_path)
    assert (tmp_path / "two").read_text() == text(ENGLISH)
