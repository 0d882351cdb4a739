"""`--lsaccel-fp8` through fairseq-train, with FP8 forced on at a tiny size."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from tests.fairseq.trainer_runs import AMP_ON_A_CPU, LSACCEL, STAND_IN_GRAPHS, distance, weights
from tests.support import fairseq_runs
from tests.support.fairseq_runs import JSON_LOG, TINY_MODEL, train

MODEL = (*TINY_MODEL, *(f"--{side}-{size}embed-dim=32" for side in ("encoder", "decoder") for size in ("", "ffn-")))
RUN = (*LSACCEL, "--fp16", "--fp16-init-scale", 4, "--dropout", 0.1, "--disable-validation")
FP8 = "--lsaccel-fp8"
FORCED = STAND_IN_GRAPHS + "from tests.support import fp8\nfp8.force()\n"


COPIES = "FP8: Adam writes copies of"
WITHOUT_COPIES = "from lsaccel.engine import layout\nlayout.copies_for = lambda *args: None\n"
# Each way runs `edit` on the model at some point between two updates.
EDITS = """
import sys, fairseq_cli.train as script
from fairseq.optim.lr_scheduler.fixed_schedule import FixedLRSchedule
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer
models = []

def wrap(owner, name, after=lambda result: models[0].decoder.layers[0].fc1.weight.data[1].neg_()):
    stock = getattr(owner, name)
    def wrapper(*args, **kwargs):
        after(result := stock(*args, **kwargs))
        return result
    setattr(owner, name, wrapper)

wrap(TranslationTask, "build_model", models.append)
"""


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


@pytest.mark.parametrize(
    ("edits", "copies"),
    [
        ("", True),
        ("wrap(TranslationTask, 'valid_step')", True),
        ("wrap(script, 'validate_and_save')", False),
        ("wrap(Trainer, 'train_step')", False),
        ("wrap(FixedLRSchedule, 'step_update')", False),
    ],
)
def test_adams_copies_of_the_weights_change_nothing_and_miss_no_edit(corpus, tmp_path, edits, copies):
    flags = *(flag for flag in RUN if flag != "--disable-validation"), FP8, "--validate-interval-updates", 2
    usual, casting = (
        train(corpus, tmp_path / name, *flags, model=MODEL, prelude=FORCED + EDITS + more + edits)
        for name, more in (("usual", ""), ("casting", WITHOUT_COPIES))
    )
    assert (COPIES in usual.output) == copies and COPIES not in casting.output
    assert usual.losses == casting.losses and distance(weights(tmp_path / "usual"), weights(tmp_path / "casting")) == 0


def test_copies_change_nothing_under_amp_and_without_max_tokens(corpus, tmp_path):
    allowed = "import lsaccel.fairseq_ext.fp8 as flag\nflag.check_run = lambda *args: None\n"  # it asks for a GPU
    flags = *LSACCEL, FP8, "--amp", "--fp16-init-scale", 4, "--disable-validation", "--max-update", 3, "--batch-size", 8
    flags += ("--arch", "transformer", *MODEL, "--criterion", "label_smoothed_cross_entropy", *JSON_LOG)
    flags += ("--optimizer", "adam", "--lr", 0.002, "--distributed-world-size", 1)
    usual, casting = (
        fairseq_runs.run(
            "train", corpus, "--save-dir", tmp_path / name, *flags, prelude=FORCED + AMP_ON_A_CPU + allowed + more
        )
        for name, more in (("usual", ""), ("casting", WITHOUT_COPIES))
    )
    assert COPIES in usual.output and COPIES not in casting.output and "autocast torch.float16" in usual.stdout
    assert usual.losses == casting.losses and distance(weights(tmp_path / "usual"), weights(tmp_path / "casting")) == 0


def test_an_edited_training_script_gets_no_copies(corpus, tmp_path):
    script = Path(importlib.util.find_spec("fairseq_cli.train").origin).read_text()
    for name, text in (("copied", script), ("edited", script + "\n# and a line of one's own\n")):
        (tmp_path / f"{name}.py").write_text(text)
        prelude = f"{EDITS}sys.path.append({str(tmp_path)!r})\nfrom {name} import cli_main as main"
        assert (COPIES in run(corpus, tmp_path / name, 4, FP8, prelude=prelude).output) == (name == "copied")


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
