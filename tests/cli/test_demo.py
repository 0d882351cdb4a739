"""`lsaccel demo`, from text to BLEU."""

import gzip
import re

import pytest
import sacrebleu

from lsaccel.cli.main import main
from lsaccel.text.reading import read_lines
from tests.support.fairseq_runs import run


def bleu(result):
    return float(re.match(r"BLEU = (\S+) ", result.stdout.splitlines()[-1])[1])


def test_the_default_demo_learns_to_translate_unseen_sentences(demo_run):
    result, folder = demo_run
    translations, references = (list(read_lines(folder / name)) for name in ("translations.txt", "text/test.de"))
    assert bleu(result) >= 50
    assert bleu(result) == pytest.approx(sacrebleu.corpus_bleu(translations, [references]).score, abs=0.006)
    assert not set(read_lines(folder / "text/test.en")) & set(read_lines(folder / "text/train.en"))


def test_it_shows_progress_and_samples_and_trains_the_fused_model(demo_run):
    result, folder = demo_run
    assert "synthetic" in result.stdout
    assert len(re.findall(r"update \d+ of 300: validation loss .* BLEU", result.stdout)) == 3
    assert f"translation  {next(read_lines(folder / 'translations.txt'))}" in result.stdout
    assert "path: model and loss run as one step" in (folder / "checkpoints/train.log").read_text()


def test_a_corpus_of_ones_own_leaves_no_files(raw_corpus, tmp_path):
    for folder in ("corpus", "scratch", "cwd"):
        (tmp_path / folder).mkdir()
    for path in raw_corpus.iterdir():
        (tmp_path / "corpus" / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    result = run(
        *("lsaccel", "demo", "--corpus", "../corpus", "-s", "de", "-t", "en", "--updates", 2, "--vocab-size", 200),
        prelude=f"import tempfile; tempfile.tempdir = {str(tmp_path / 'scratch')!r}",
        cwd=tmp_path / "cwd",
    )
    assert "update 2 of 2" in result.stdout
    assert f"source       {next(read_lines(raw_corpus / 'test.de'))}" in result.stdout
    assert bleu(result) < 5
    assert not [*(tmp_path / "scratch").glob("lsaccel*"), *(tmp_path / "cwd").iterdir()]


def test_a_failed_training_run_shows_why():
    prelude = (
        "from lsaccel.cli import demo; demo._SYNTHETIC_FLAGS = ['--arch=absent']; demo._SYNTHETIC_SIZES['train'] = 99"
    )
    result = run("lsaccel", "demo", "--vocab-size", 200, prelude=prelude, check=False)
    assert result.returncode == 1
    assert re.search(r"invalid choice: 'absent'.*`lsaccel train` stopped with status 2", result.stderr, re.DOTALL)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-t fr", "pass --corpus"),
        ("--corpus absent", "is not a folder"),
        ("--corpus .", "found neither train.en"),
        ("--workdir .", "already exists"),
    ],
)
def test_mistakes_are_refused(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "precious").touch()
    assert main(["demo", *line.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.gpu
def test_the_demo_on_a_gpu():
    result = run("lsaccel", "demo", gpu=True)
    assert "Training on the GPU" in result.stdout
    assert bleu(result) >= 50
