"""`lsaccel bench train --framework hf` at a CPU's size. Structure and arithmetic only."""

import pytest
import torch

from lsaccel.bench.hf import jobs, models, worker
from lsaccel.bench.training.corpus import seeded_corpus
from lsaccel.bench.training.workload import Timing
from lsaccel.cli.main import main
from tests.bench.test_bench_command import bench, cells_of, measured


def test_every_system_gets_a_cell_and_the_same_words(tmp_path):
    brief = ("--models", "bart-large", "--tasks", "adamw,fsdp", "--seconds", 0, "--repeats", 1, "--batches", 1)
    results, printed, output = measured(tmp_path, "train", "--framework", "hf", *brief)
    stock, own, limit, *sharded = results["hf"]
    assert [row["warnings"] for row in sharded] == [[], []]
    assert stock["words_per_update"] == own["words_per_update"] == limit["words_per_update"]
    (line,) = cells_of(printed, "AdamW")
    assert line[5] == f"{stock['ms_per_update'] / own['ms_per_update']:.1f}×"
    assert bench("report", output) == printed


@pytest.mark.parametrize(
    ("job", "model"),
    [
        *(("translation", "opus-mt"), ("summarisation", "bart-large"), ("generation", "nllb-600m")),
        *(("adafactor", "flan-t5-base"), ("lora", "nllb-600m"), ("qlora", "flan-t5-xl"), ("sampling", "nllb-600m")),
        *(("lean-lora", "whisper-large-v3"), ("transcribing", "whisper-small")),
    ],
)
def test_each_job_runs_fused(job, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stems, shape = seeded_corpus(tmp_path / "corpus", 96, 100).stems, jobs.SHAPES[model].small()
    row = worker.measure(jobs.HfCell("lsaccel", job, model, shape, 1, stems, "fp32", Timing(0, 1, 1)))
    assert row["warnings"] == [] and row["timed_updates"] == 1


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("opus-mt", 74),
        ("bart-large", 406),
        ("nllb-600m", 615),
        ("flan-t5-base", 248),
        ("flan-t5-large", 783),
        ("flan-t5-xl", 2850),
        ("nllb-3.3b", 3345),
        ("whisper-small", 241),
        ("whisper-large-v3", 1542),
    ],
)
def test_the_shapes_have_the_published_numbers_of_parameters(name, millions):
    model = models.build_model(jobs.SHAPES[name], torch.device("meta"))
    assert round(model.num_parameters(only_trainable=True) / 1e6) == millions


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--framework hf --models 6e6d", "not 6e6d"),
        ("--framework hf --systems pytorch", "not pytorch"),
        ("--framework hf --max-tokens 512", "--max-tokens does not apply"),
        ("--framework hf --tasks summarisation --models opus-mt", "no cell"),
        ("--tasks generation", "--tasks does not apply"),
    ],
)
def test_flags_that_do_not_apply_are_refused(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "train", *words.split()]) == 1
    assert message in capsys.readouterr().err
