"""`--lsaccel-fp8` through fairseq-train, with FP8 forced on at a tiny size."""

import shutil

import pytest

from tests.fairseq_ext.trainer_runs import AMP_ON_A_CPU, LSACCEL, STAND_IN_GRAPHS, distance, weights
from tests.support import fairseq_runs
from tests.support.fairseq_runs import JSON_LOG, TINY_MODEL, train

MODEL = (*TINY_MODEL, *(f"--{side}-{size}embed-dim=32" for side in ("encoder", "decoder") for size in ("", "ffn-")))
RUN = (*LSACCEL, "--fp16", "--fp16-init-scale", 4, "--dropout", 0.1, "--disable-validation")
FP8 = "--lsaccel-fp8"
FORCED = STAND_IN_GRAPHS + "from tests.support import fp8\nfp8.force()\n"


def run(corpus, folder, updates, *flags, prelude="", **options):
    flags = (*RUN, "--max-update", updates, *flags)
    return train(corpus, folder, *flags, model=MODEL, prelude=FORCED + prelude, **options)


def test_a_run_resumes_exactly_and_may_switch_fp8_on_or_off(corpus, tmp_path):
    whole, plain = run(corpus, tmp_path / "whole", 6, FP8), run(corpus, tmp_path / "plain", 3)
    assert "FP8: in each product that gains" in whole.output
    assert whole.losses[:3] != plain.losses and whole.losses[:3] == pytest.approx(plain.losses, rel=0.01)
    run(corpus, tmp_path / "parts", 3, FP8)
    shutil.copytree(tmp_path / "parts", tmp_path / "off")
    assert run(corpus, tmp_path / "parts", 6, FP8).losses == whole.losses[3:]
    assert distance(weights(tmp_path / "parts"), weights(tmp_path / "whole")) == 0
    off, on = run(corpus, tmp_path / "off", 6), run(corpus, tmp_path / "plain", 6, FP8)
    assert "FP8" not in off.output.replace(str(tmp_path), "")
    assert off.losses == pytest.approx(whole.losses[3:], rel=0.01) == on.losses


def test_it_runs_under_amp_and_without_max_tokens(corpus, tmp_path):
    allowed = "import lsaccel.fairseq_ext.fp8 as flag\nflag.check_run = lambda *args: None\n"  # it asks for a GPU
    flags = *LSACCEL, "--amp", "--amp-init-scale", 4, "--disable-validation", "--max-update", 3, "--batch-size", 8
    flags += ("--arch", "transformer", *MODEL, "--criterion", "label_smoothed_cross_entropy", *JSON_LOG)
    flags += ("--optimizer", "adam", "--lr", 0.002, "--distributed-world-size", 1)
    prelude = FORCED + AMP_ON_A_CPU + allowed
    on, off = (
        fairseq_runs.run("train", corpus, "--save-dir", tmp_path / name, *flags, *more, prelude=prelude)
        for name, more in (("on", [FP8]), ("off", []))
    )
    assert "autocast torch.float16" in on.stdout
    assert on.losses != off.losses and on.losses == pytest.approx(off.losses, rel=0.01)


def test_a_loss_scale_that_is_too_high_skips_updates_as_in_16_bits(corpus, tmp_path):
    result = run(corpus, tmp_path, 2, FP8, "--fp16-init-scale", 2**17)
    assert "gradient overflow detected" in result.output and len(result.losses) >= 2
    assert all(tensor.isfinite().all() for name, tensor in weights(tmp_path).items() if "weight" in name)


def test_stages_and_two_ranks_use_it(corpus, tmp_path):
    stages = ("--lsaccel-parts", "model", "--fp16-no-flatten-grads")
    for name, flags, options in (("stages", stages, {}), ("ranks", (), {"ranks": 2})):
        on, off = (run(corpus, tmp_path / f"{name}{len(more)}", 2, *flags, *more, **options) for more in ([FP8], []))
        assert on.updates != off.updates and on.losses != off.losses
        assert on.losses == pytest.approx(off.losses, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "Add --fp16 or --bf16"), (("--bf16", "--lsaccel-parts", "optimizer"), "needs fused layers")],
)
def test_a_run_that_cannot_use_it_is_refused(corpus, tmp_path, flags, message):
    result = train(corpus, tmp_path, *LSACCEL, FP8, *flags, check=False)
    assert result.returncode and message in result.stderr and not result.updates


def test_a_model_too_small_to_gain_is_told_so(corpus, tmp_path):
    result = train(corpus, tmp_path, *RUN, FP8, "--max-update", 1)
    assert "would gain nothing at any size of batch" in result.output


def test_muon_follows_its_16_bit_run(corpus, tmp_path):
    on, off = (
        run(corpus, tmp_path / name, 4, "--optimizer", "muon", *flags) for name, flags in (("on", [FP8]), ("off", []))
    )
    assert on.losses != off.losses and on.losses == pytest.approx(off.losses, rel=0.01)
