"""`lsaccel bench train --framework hf` at a CPU's size. Structure and arithmetic only."""

import json

import pytest
import torch

from lsaccel.bench.training.with_hf import cells, worker
from lsaccel.cli.main import main


def test_every_task_gets_its_cells_and_a_table(tmp_path, capsys):
    output = tmp_path / "results.json"
    brief = ["--models", "bart-large", "--seconds", "0", "--repeats", "1", "--batches", "1"]
    assert main(["bench", "train", "--framework", "hf", *brief, "--output", str(output)]) == 0
    rows = {(row["task"], row["system"]): row for row in json.loads(output.read_text())["hf"]}
    assert len(rows) == 8 and {row["status"] for row in rows.values()} == {"ok"}
    stock, own, limit = (rows["translation", system] for system in ("stock", "lsaccel", "limit"))
    assert own["words_per_update"] == limit["words_per_update"] and stock["padding"] < own["padding"]
    assert stock["parameters"] == own["parameters"] == limit["parameters"]
    printed = capsys.readouterr().out
    assert f"{own['words_per_second'] / stock['words_per_second']:.2f}×" in printed
    assert main(["bench", "report", str(output)]) == 0 and capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("name", "millions"), [("opus-mt", 74), ("bart-large", 406), ("nllb-600m", 615), ("flan-t5-base", 248)]
)
def test_the_shapes_have_the_published_numbers_of_parameters(name, millions):
    model = worker.build_model(cells.SHAPES[name], torch.device("meta"))
    assert round(model.num_parameters(only_trainable=True) / 1e6) == millions


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--framework hf --models 6e6d", "not 6e6d"),
        ("--framework hf --systems pytorch", "not pytorch"),
        ("--framework hf --max-tokens 512", "--max-tokens does not apply"),
        ("--framework hf --tasks summarisation --models opus-mt", "no cell"),
        ("--tasks generation", "only to --framework hf"),
    ],
)
def test_flags_that_do_not_apply_are_refused(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "train", *words.split()]) == 1
    assert message in capsys.readouterr().err
