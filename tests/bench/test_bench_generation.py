"""`lsaccel bench generate` at a tiny size. Structure and arithmetic only: no test judges a time."""

import pytest

from lsaccel.cli.main import main
from tests.bench.test_bench_command import bench, cells_of, has_gpu, measured


def test_batches_epochs_and_the_command_are_measured_beside_stock(corpus, tmp_path):
    if has_gpu():
        pytest.skip("on a GPU this builds full-size models")
    flags = ("--sentences", 1, "--data", corpus, "--epochs", 2, "--batch-size", 64)
    results, printed, output = measured(tmp_path, "generate", *flags)
    rows = {(row["kind"], row["system"]): row for row in results["generate"]}
    assert len(rows) == 6 and {row["status"] for row in rows.values()} == {"ok"}
    assert f"{rows['search', 'stock']['seconds'] / rows['search', 'lsaccel']['seconds']:.1f}×" in printed
    stock, fused = rows["command", "stock"], rows["command", "lsaccel"]
    assert stock["bleu"] == fused["bleu"]
    assert cells_of(printed, "command")[0][4:6] == [f"{row['tokens_per_second']:,.0f}" for row in (stock, fused)]
    assert cells_of(printed, "epoch")[0][2] == f"{rows['epoch', 'stock']['whole_seconds']:.2f}"
    assert bench("report", output) == printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--epochs", "3"], "apply only to --data"),
        (["--data", "{empty}"], "no binarised train split"),
        (["--data", "{corpus}", "--epochs", "1"], "at least 2"),
        (["--data", "{corpus}", "--systems", "stock"], "needs lsaccel among --systems"),
    ],
)
def test_mistakes_are_refused_at_once(words, message, corpus, tmp_path, capsys):
    words = [word.format(empty=tmp_path, corpus=corpus) for word in words]
    assert main(["bench", "generate", *words, "--output", str(tmp_path / "results.json")]) != 0
    assert message in capsys.readouterr().err
