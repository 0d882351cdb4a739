"""`lsaccel bench`, end to end at a tiny size. Structure and arithmetic only: no test judges a time."""

import argparse
import contextlib
import copy
import io
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from lsaccel.bench.report import results as files
from lsaccel.bench.training.workload import SYSTEMS, find_model
from lsaccel.cli.main import main

BRIEF = ("--models", "small", "--seconds", 0, "--repeats", 2, "--batches", 2, "--compile", "off")


def bench(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["bench", *map(str, words)]) == 0
    return printed.getvalue()


def measured(folder, *words):
    output = folder / "results.json"
    printed = bench(*words, "--output", output)
    return json.loads(output.read_text()), printed, output


def parsed(benchmark, *words):
    benchmark.add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(words)


def cells_of(printed, first):
    """The table rows that begin with `first`."""
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in printed.splitlines())
    return [row for row in rows if row[0] == first]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return measured(tmp_path_factory.mktemp("train"), "train", *BRIEF, "--max-tokens", 128, "--vocab-size", 200)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    if has_gpu():
        pytest.skip("on a GPU this is the whole benchmark")
    return measured(tmp_path_factory.mktemp("kernels"), "kernels", "--repeats", 2, "--groups", "dropout")


def has_gpu():
    import torch

    return torch.cuda.is_available()


def test_every_system_trains_the_same_model_on_the_same_words(training):
    rows = training[0]["train"]
    assert [row["system"] for row in rows] == list(SYSTEMS)
    assert {row["parameters"] for row in rows} == {find_model("small").parameters(200)}
    stock, pytorch, lsaccel, limit = rows
    assert len({row["words_per_update"] for row in (stock, lsaccel, limit)}) == 1
    assert abs(pytorch["words_per_update"] - stock["words_per_update"]) <= pytorch["shape"][2] / 2


def test_the_figures_follow_from_the_repeats(training):
    for row in training[0]["train"]:
        assert len(row["repeats"]) == 2 and row["words_per_second"] == statistics.median(row["repeats"])
        assert row["words_per_second"] * row["ms_per_update"] / 1000 == pytest.approx(row["words_per_update"])
        if row["system"] == "limit":
            assert row["adam_ms"] == pytest.approx(30 * row["parameters"] / row["bandwidth"] * 1000)
            assert row["ms_per_update"] > row["adam_ms"]


def test_it_prints_a_table_and_draws_a_plot(training):
    results, printed, output = training
    stock, _, own, limit = speeds = [row["words_per_second"] for row in results["train"]]
    (line,) = cells_of(printed, f"{stock:,.0f}")
    assert line[:6] == [*(f"{speed:,.0f}" for speed in speeds), f"{own / stock:.1f}×", f"{own / limit:.0%}"]
    assert ("These are CPU figures" in printed) != has_gpu()
    assert {"torch", "fairseq", "lsaccel"} <= set(results["runs"][0]["machine"]["versions"])
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_on_a_gpu_memory_counts_the_weights_and_adams_state(training):
    for row in training[0]["train"]:
        if row["system"] != "limit":
            assert 14 * row["parameters"] < row["reserved_bytes"]
    assert all(row["capture_seconds"] > 0 for row in training[0]["train"] if row["system"] == "lsaccel")


def test_fp8_has_a_row_and_a_limit_of_its_own(tmp_path):
    options = ("--max-tokens", 128, "--vocab-size", 200, "--precision", "bf16", "--systems", "lsaccel-fp8,limit-fp8")
    results, printed, _ = measured(tmp_path, "train", *BRIEF, *options)
    own, limit = (row["words_per_second"] for row in results["train"])
    assert cells_of(printed, f"{own:,.0f}") == [[f"{own:,.0f}", f"{limit:,.0f}"]]


def test_two_ranks_on_raw_text_in_fp16(tmp_path):
    if has_gpu():
        pytest.skip("two ranks would need two GPUs")
    words = [f"{a}{b}{c}" for a in "bdfk" for b in "aeiou" for c in "lmnrst"]
    for seed, language in enumerate(("xx", "yy")):
        rng = random.Random(seed)
        lines = (" ".join(rng.choices(words, k=rng.randint(2, 9))) + "\n" for _ in range(200))
        (tmp_path / f"train.{language}").write_text("".join(lines))
    data = ("--data", tmp_path, "-s", "xx", "-t", "yy", "--repeat", 2, "--vocab-size", 64, "--max-tokens", 64)
    options = ("--distributed-world-size", 2, "--precision", "fp16", "--update-freq", 2)
    flags = (*BRIEF, *data, *options, "--systems", "lsaccel", "--output", tmp_path / "ranks.json")
    command = [sys.executable, "-m", "lsaccel", "bench", "train", *map(str, flags)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    one, two = files.load(tmp_path / "ranks.json")["train"]
    assert 64 < one["words_per_update"] <= 2 * 64 < two["words_per_update"] <= 4 * 64
    assert cells_of(printed, "2")[0][-1] == f"{two['words_per_second'] / one['words_per_second']:.2f}×"
    assert printed.count("repeated 2 times") == 1


def test_a_kernels_line_sums_both_passes(kernels):
    results, printed, _ = kernels
    (row,) = results["kernels"]
    own, eager = (row["forward"][key] + row["backward"][key] for key in ("lsaccel_us", "eager_us"))
    assert cells_of(printed, f"{own:,.1f}") == [[f"{own:,.1f}", f"{eager / own:.2f}×"]]


def test_report_merges_files_and_keeps_out_of_memory_as_a_cell(training, kernels, tmp_path):
    later = copy.deepcopy(training[0])
    keys = (*files.KEYS["train"], "system", "run")
    later["train"] = [
        {key: row[key] for key in keys} | {"status": status}
        for row, status in zip(later["train"], ("out of memory", "failed", "out of time"), strict=False)
    ]
    files.save(later, tmp_path / "later.json")
    outputs = ("--output", tmp_path / "all.json", "--plot", tmp_path / "speed.svg")
    printed = bench("report", training[2], kernels[2], tmp_path / "later.json", *outputs)
    merged = files.load(tmp_path / "all.json")
    assert [row["run"] for row in merged["train"]] == [2, 0, 0, 0]
    assert {row["run"] for row in merged["kernels"]} == {1}
    assert len(cells_of(printed, "out of memory")) == 1
    assert "<svg" in (tmp_path / "speed.svg").read_text()


def test_report_refuses_to_mix_devices(training, tmp_path, capsys):
    other = copy.deepcopy(training[0])
    other["runs"][0]["machine"]["device"] = "Another card"
    files.save(other, tmp_path / "other.json")
    assert main(["bench", "report", str(training[2]), str(tmp_path / "other.json")]) == 1
    assert "different devices" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --models 0e6d", "no model '0e6d'"),
        ("train --data absent", "not a folder"),
        ("train --data .", "train.en"),
        ("train --repeat 2", "only to --data"),
        ("train -s en", "both"),
        ("train -s en -t de", "--data"),
        ("train --max-tokens 1 --systems limit", "no sentence"),
        ("train --systems limit-fp8 --precision fp32", "fp16 or bf16"),
        ("train --output old.json", "already exists"),
        ("kernels --output table.txt", "end in .json"),
        ("train --framework neurst --seconds 0", "--seconds does not apply"),
        ("train --framework neurst --models 12e12d", "not 12e12d"),
        ("train --framework neurst", "needs --data"),
        ("train --systems compiled", "not compiled"),
        ("all --bleu-data .", "no binarised train split"),
        ("all --only quality", "--bleu-data"),
        ("report old.json", "not a results file"),
    ],
)
def test_mistakes_get_one_line_and_lose_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("old.json").write_text("[1]")
    assert main(["bench", *words.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["old.json"] and Path("old.json").read_text() == "[1]"


def test_default_names_do_not_overwrite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bench-train.json").touch()
    assert files.free_path(None, "bench-train") == Path("bench-train-2.json")


def test_neurst_gets_the_options_and_its_rows_are_saved(tmp_path, monkeypatch):
    calls = []

    def measure_neurst(*args, report):
        calls.append(args)
        shared = {"max_tokens": 64, "device": "CPU", "tensorflow": "2"}
        return [
            {"variant": name, "words_per_second": speed, **shared} for name, speed in (("stock", 2), ("lsaccel", 5))
        ]

    monkeypatch.setattr("lsaccel.bench.training.with_neurst.measure_neurst", measure_neurst)
    options = ("--data", tmp_path, "--models", "base", "--precision", "fp32", "--max-tokens", 64, "--vocab-size", 99)
    results, printed, _ = measured(tmp_path, "train", "--framework", "neurst", *options)
    assert calls == [(tmp_path, ("en", "de"), [64], "transformer_base", "float32", 99)]
    assert len(results["neurst"]) == 2 and "2.5×" in printed and "CPU figures" in printed


def test_the_example_script_is_the_training_benchmark():
    script = Path(__file__).parents[2] / "examples" / "benchmark_wps.py"
    result = subprocess.run([sys.executable, script, "--help"], capture_output=True, text=True, check=True)
    assert "lsaccel bench train" in result.stdout and "--distributed-world-size" in result.stdout
