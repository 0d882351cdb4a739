"""`ls_adam` through fairseq-train, on a stock model, against stock's optimizer."""

import pytest

from tests.fairseq_ext.optimizer_runs import (
    FLATTEN_ON_CPU,
    FP16,
    FROZEN_AND_LEARNING_CRITERION,
    LSACCEL,
    ONLY_OPTIMIZER,
    STEADY,
    column,
    last,
    weights,
)
from tests.support.backends import relative_error
from tests.support.fairseq_runs import load_checkpoint, train

SHOW_OPTIMIZER = """
from fairseq.trainer import Trainer
begin = Trainer.begin_epoch
Trainer.begin_epoch = lambda self, epoch: (print("optimizer:", type(self.optimizer).__name__), begin(self, epoch))
"""

SCALED_ON_A_CPU_WITH_OVERFLOWS = """
import functools, itertools, torch
from fairseq.tasks.translation import TranslationTask
torch.cuda.amp.GradScaler = functools.partial(torch.amp.GradScaler, "cpu")
build, passes = TranslationTask.build_model, itertools.count()

def overflowing(*args, **kwargs):
    model = build(*args, **kwargs)
    model.decoder.embed_tokens.weight.register_hook(lambda gradient: gradient / (next(passes) not in (1, 2, 3, 5)))
    return model

TranslationTask.build_model = overflowing
"""


def both(corpus, folder, *flags, prelude="", **options):
    """The same run with stock's optimizer and with the fused one. Under --amp, stock's needs the corrections."""
    corrected = (*ONLY_OPTIMIZER[:-1], "none") * ("--amp" in flags)
    stock = train(corpus, folder / "stock", *STEADY, *corrected, *flags, prelude=prelude, **options)
    fused = train(
        corpus, folder / "fused", *STEADY, *ONLY_OPTIMIZER, *flags, prelude=SHOW_OPTIMIZER + prelude, **options
    )
    assert f"optimizer: Fused{'AMP' * ('--amp' in flags)}Optimizer" in fused.stdout
    assert column(fused, "lr") == column(stock, "lr")
    return fused, stock, relative_error(weights(last(folder / "fused")), weights(last(folder / "stock")))


@pytest.mark.parametrize(
    "flags",
    [
        "--clip-norm 0.5 --weight-decay 0.5 --adam-betas (0.8,0.9) --share-all-embeddings --update-freq 2",
        "--encoder-layerdrop 0.5 --decoder-layerdrop 0.5 --weight-decay 0.5",
        "--lr-scheduler cosine --warmup-updates 2 --sentence-avg",
        "--lr-scheduler inverse_sqrt --warmup-updates 3",
        "--lr-scheduler polynomial_decay --total-num-update 9",
        "--lr-scheduler tri_stage --warmup-steps 2 --hold-steps 1 --decay-steps 3",
        "--lr-scheduler triangular --max-lr 0.004 --lr-period-updates 4",
        "--lr-scheduler reduce_lr_on_plateau --lr-threshold 0.9 --lr-shrink 0.5 --max-tokens 500",
        "--lr-scheduler step --lr-deacy-period 2 --lr-decay 0.5",
        "--lr-scheduler manual --update2lr {'1':0.001,'3':0.004}",
        "--lr 0.002,0.001 --max-tokens 500",
    ],
)
def test_fp32_runs_match_stock(corpus, tmp_path, flags):
    fused, stock, error = both(corpus, tmp_path, "--max-update", 8, *flags.split())
    assert error < 1e-5
    for key in ("loss", "gnorm"):
        assert column(fused, key) == pytest.approx(column(stock, key), abs=0.0011)


@pytest.mark.parametrize(
    "flags",
    [
        "--fp16-init-scale 8192 --fp16-scale-window 2 --clip-norm 0.5",
        "--fp16-init-scale 2048 --fp16-scale-window 1 --fp16-scale-tolerance 0.6 --threshold-loss-scale 64",
    ],
)
def test_the_loss_scale_moves_as_in_stock(corpus, tmp_path, flags):
    fused, stock, error = both(corpus, tmp_path, "--fp16", "--max-update", 8, *flags.split(), prelude=FLATTEN_ON_CPU)
    assert column(fused, "loss_scale") == column(stock, "loss_scale")
    assert fused.output.count("gradient overflow") == stock.output.count("gradient overflow") > 0
    assert error < 2**-10


def test_amp_retries_skips_and_saves_as_in_stock(corpus, tmp_path):
    flags = ("--amp", "--amp-init-scale", 64, "--clip-norm", 0.5, "--max-update", 3)
    fused, stock, error = both(corpus, tmp_path, *flags, prelude=SCALED_ON_A_CPU_WITH_OVERFLOWS)
    assert column(fused, "loss_scale") == column(stock, "loss_scale")
    for message in ("AMP: overflow detected", "AMP: skipping this batch"):
        assert fused.output.count(message) == stock.output.count(message) > 0
    assert error < 1e-5
    assert load_checkpoint(last(tmp_path / "fused"))["optimizer_history"][-1]["optimizer_name"] == "AMPOptimizer"


@pytest.mark.parametrize("parts", ["optimizer", "none"])
def test_amp_resumes_with_its_loss_scale_and_its_place_in_the_window(corpus, tmp_path, parts):
    flags = (*ONLY_OPTIMIZER[:-1], parts, "--amp", "--amp-init-scale", 4, "--amp-scale-window", 2)
    scaled = SCALED_ON_A_CPU_WITH_OVERFLOWS.partition("build, passes")[0]
    runs = [train(corpus, tmp_path, *flags, "--max-update", stop, prelude=scaled) for stop in (3, 5)]
    assert [column(run, "loss_scale") for run in runs] == [[4, 8, 8], [16, 16]]


def test_frozen_parameters_and_the_criterions_own(corpus, tmp_path):
    _, _, error = both(corpus, tmp_path, "--weight-decay", 0.5, prelude=FROZEN_AND_LEARNING_CRITERION)
    fused, stock = (float(load_checkpoint(last(tmp_path / run))["criterion"]["gain"]) for run in ("fused", "stock"))
    assert error < 1e-5
    assert fused == pytest.approx(stock) and fused < 1


def test_two_ranks_match_stock(corpus, tmp_path):
    assert both(corpus, tmp_path, "--clip-norm", 0.5, ranks=2)[2] < 1e-5


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (("--use-old-adam",), "LSAdam"),
        (("--memory-efficient-fp16", *FP16), "MemoryEfficientFP16Optimizer"),
    ],
)
def test_flags_that_need_stocks_optimizer_get_it_and_the_log_says_why(corpus, tmp_path, flags, kept):
    flags = (*LSACCEL, "--optimizer", "ls_adam", *flags)
    run = train(corpus, tmp_path, *flags, "--max-update", 1, prelude=SHOW_OPTIMIZER)
    assert f"optimizer: {kept}" in run.stdout
    assert f"{flags[4]} needs stock's optimizer" in run.output
    assert column(train(corpus, tmp_path, *flags, "--max-update", 2), "num_updates") == [2]


def test_a_patch_of_stocks_adam_runs(corpus, tmp_path):
    prelude = "from fairseq.optim.adam import Adam; Adam.step = lambda *_: print('my step')"
    run = train(corpus, tmp_path, *LSACCEL, "--max-update", 2, prelude=prelude)
    assert run.stdout.count("my step") == 2 and "Adam.step was patched" in run.output


def test_block_momentum_keeps_stocks_optimizer_and_resumes(corpus, tmp_path):
    flags = (*LSACCEL, "--use-bmuf", "--global-sync-iter", 2, "--warmup-iterations", 1)
    assert "--use-bmuf needs stock's optimizer" in train(corpus, tmp_path, *flags, "--max-update", 2, ranks=2).output
    assert column(train(corpus, tmp_path, *flags, "--max-update", 4, ranks=2), "num_updates") == [3, 4]


def test_half_precision_moments_are_refused_by_name(corpus, tmp_path):
    run = train(corpus, tmp_path, *LSACCEL, "--fp16-adam-stats", check=False)
    assert run.returncode and "--fp16-adam-stats needs NVIDIA's apex" in run.stderr
