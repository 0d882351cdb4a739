"""Resuming under lsaccel, from stock's checkpoints and from its own."""

from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.optimizer_state import refuse_other_optimizer
from tests.fairseq_ext.optimizer_runs import (
    FLATTEN_ON_CPU,
    FP16,
    LS_NAMES,
    LSACCEL,
    STEADY,
    WITHOUT_COPIES,
    column,
    drift,
    last,
    weights,
)
from tests.support.fairseq_runs import generate, load_checkpoint, make_corpus, run_python, train

FORMAT_1 = Path(__file__).parent / "checkpoints" / "format_1.pt"
FORMAT_1_CORPUS = {"pairs": 40, "words": 6, "longest": 5}
FORMAT_1_FLAGS = (
    *(*LSACCEL, *LS_NAMES, *FP16, "--fp16-scale-window", 5, "--share-all-embeddings", "--max-tokens", 60),
    *("--encoder-layers", 1, "--decoder-layers", 1, "--encoder-embed-dim", 4, "--decoder-embed-dim", 4),
    *("--encoder-ffn-embed-dim", 4, "--decoder-ffn-embed-dim", 4),
)


@pytest.mark.parametrize(
    ("flags", "prelude", "limit"),
    [
        pytest.param((), "", 1e-3, id="fp32"),
        pytest.param(("--share-all-embeddings",), WITHOUT_COPIES, 1e-3, id="fp32-without-copies"),
        pytest.param(("--optimizer", "nag", "--momentum", 0.9), "", 1e-3, id="nag"),
        pytest.param((*FP16, "--share-all-embeddings"), FLATTEN_ON_CPU, 0.05, id="fp16"),
        pytest.param(FP16, FLATTEN_ON_CPU + WITHOUT_COPIES, 0.05, id="fp16-without-copies"),
        pytest.param((*FP16, "--fp16-no-flatten-grads"), "", 0.05, id="fp16-unflattened"),
    ],
)
def test_a_stock_run_continues_as_it_would_under_stock(corpus, tmp_path, flags, prelude, limit):
    flags = flags if "nag" in flags else (*flags, *STEADY)
    train(corpus, tmp_path / "start", *flags, "--max-update", 3, prelude=prelude)
    start = last(tmp_path / "start")
    flags = (*flags, "--restore-file", start, "--max-update", 6, "--fp16-init-scale", 1)
    stock = train(corpus, tmp_path / "stock", *flags, prelude=prelude)
    names = () if "nag" in flags else LS_NAMES
    fused = train(corpus, tmp_path / "fused", *flags, *LSACCEL, *names)
    assert column(fused, "num_updates") == [4, 5, 6]
    assert fused.updates[-1].get("loss_scale") == stock.updates[-1].get("loss_scale") != 1
    assert drift(last(tmp_path / "fused"), last(tmp_path / "stock"), start) < limit


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        pytest.param(("--encoder-layerdrop", 0.3), {}, id="fp32"),
        pytest.param(("--fp16", "--fp16-init-scale", 1024, "--fp16-scale-window", 4), {}, id="fp16"),
        pytest.param((*FP16, "--optimizer", "adamax"), {"prelude": FLATTEN_ON_CPU}, id="fp16-adamax"),
        pytest.param(FP16, {"ranks": 2}, id="two-ranks"),
        pytest.param(("--bf16",), {}, id="bf16"),
    ],
)
def test_twenty_updates_equal_ten_a_restart_and_ten(corpus, tmp_path, flags, options):
    flags = (*LSACCEL, "--dropout", 0.2, "--attention-dropout", 0.1, "--disable-validation", *flags)
    whole = train(corpus, tmp_path / "whole", *flags, "--max-update", 20, **options)
    train(corpus, tmp_path / "parts", *flags, "--max-update", 10, **options)
    resumed = train(corpus, tmp_path / "parts", *flags, "--max-update", 20, **options)
    assert resumed.losses == whole.losses[10:]
    assert torch.equal(weights(last(tmp_path / "parts")), weights(last(tmp_path / "whole")))


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    """A 16-bit run under stock's names."""
    folder = tmp_path_factory.mktemp("trained")
    train(corpus, folder, *LSACCEL, *FP16, *STEADY, "--max-update", 3)
    return last(folder)


def resume(corpus, folder, checkpoint, *flags, **options):
    flags = (*LSACCEL, *FP16, *STEADY, "--restore-file", checkpoint, "--max-update", 5, *flags)
    return train(corpus, folder, *flags, **options)


FROM_PRETRAINED = """
import sys
from fairseq.models.transformer import TransformerModel
hub = TransformerModel.from_pretrained(sys.argv[1], "checkpoint_last.pt", sys.argv[2])
hub.translate("s1 s2", max_len_b=4)
print(type(hub.models[0]).__module__, "lsaccel.fairseq_ext.patches" in sys.modules)
"""


def test_stocks_names_are_saved_and_stock_translates(corpus, trained):
    checkpoint = load_checkpoint(trained)
    cfg, (history,) = checkpoint["cfg"], checkpoint["optimizer_history"]
    assert (cfg["model"].arch, cfg["criterion"]["_name"]) == ("transformer", "label_smoothed_cross_entropy")
    assert (history["criterion_name"], history["optimizer_name"]) == (
        "LabelSmoothedCrossEntropyCriterion",
        "FP16Optimizer",
    )
    assert len(generate(corpus, trained, "--beam", 1).hypotheses) == 8
    module, plugged_in = run_python(FROM_PRETRAINED, trained.parent, corpus).stdout.split()[-2:]
    assert module.startswith("fairseq.") and plugged_in == "False"


def test_stocks_names_and_ours_resume_each_other(corpus, trained, tmp_path):
    resume(corpus, tmp_path / "ours", trained, *LS_NAMES, "--max-update", 4)
    resume(corpus, tmp_path / "back", last(tmp_path / "ours"))
    resume(corpus, tmp_path / "direct", trained)
    assert torch.equal(weights(last(tmp_path / "back")), weights(last(tmp_path / "direct")))
    history = load_checkpoint(last(tmp_path / "back"))["optimizer_history"]
    assert {entry["optimizer_name"] for entry in history} == {"FP16Optimizer"} and len(history) == 3

    resume(corpus, tmp_path / "unfused", trained, "--lsaccel-parts", "criterion", prelude=FLATTEN_ON_CPU)
    assert drift(last(tmp_path / "unfused"), last(tmp_path / "direct"), trained) < 0.05


def test_averaged_weights_outrank_the_stored_masters(corpus, trained, tmp_path):
    checkpoint = load_checkpoint(trained)
    checkpoint["model"]["decoder.layers.0.fc1.bias"].fill_(0.5)
    torch.save(checkpoint, tmp_path / "averaged.pt")
    resume(corpus, tmp_path, tmp_path / "averaged.pt")
    assert (load_checkpoint(last(tmp_path))["model"]["decoder.layers.0.fc1.bias"] - 0.5).abs().max() < 0.01


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: record.update(format=2), "has format 2"),
        (lambda record: record["parameters"].pop("decoder.layers.0.fc1.bias"), "differ in decoder.layers.0.fc1.bias"),
    ],
)
def test_state_that_does_not_fit_is_refused(corpus, trained, tmp_path, damage, message):
    checkpoint = load_checkpoint(trained)
    damage(checkpoint["last_optimizer_state"]["lsaccel"])
    torch.save(checkpoint, tmp_path / "other.pt")
    run = resume(corpus, tmp_path, tmp_path / "other.pt", check=False)
    assert run.returncode and message in run.stderr and "--reset-optimizer" in run.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--optimizer", "nag"), "--optimizer adam, but this run uses nag. Use the same one, or keep only the weights"),
        (("--lr-scheduler", "inverse_sqrt"), "--reset-lr-scheduler"),
    ],
)
def test_state_of_another_optimizer_or_schedule_is_refused(corpus, trained, tmp_path, flags, message):
    flags = (*LSACCEL, *FP16, "--restore-file", trained, *flags)
    assert message in train(corpus, tmp_path, *flags, check=False).stderr.splitlines()[-1]
    assert train(corpus, tmp_path, *flags, "--reset-optimizer", "--max-update", 1, prelude=FLATTEN_ON_CPU).losses


def composite(name):
    return {"_name": "composite", "groups": {"default": {"optimizer": {"_name": name}}}}


@pytest.mark.parametrize(
    ("saved", "present"), [({"_name": "sgd"}, {"_name": "ls_adam"}), (composite("adam"), composite("adamax"))]
)
def test_optimizers_are_told_apart_behind_any_wrapper(saved, present):
    saved, present = (OmegaConf.create({"optimizer": each}) for each in (saved, present))
    refuse_other_optimizer("a.pt", {"cfg": saved}, present)
    refuse_other_optimizer("a.pt", {"cfg": present, "last_optimizer_state": {}}, present)
    with pytest.raises(UserError, match="--reset-optimizer"):
        refuse_other_optimizer("a.pt", {"cfg": saved, "last_optimizer_state": {}}, present)


def test_format_1_still_resumes(tmp_path):
    """The file holds 3 updates. Never write it again: add a file for each new format."""
    corpus = make_corpus(tmp_path / "corpus", **FORMAT_1_CORPUS)
    run = train(corpus, tmp_path, *FORMAT_1_FLAGS, "--restore-file", FORMAT_1, "--max-update", 6)
    assert column(run, "loss_scale") == [4, 8, 8]
    assert run.losses == pytest.approx([4.503, 3.872, 3.885], abs=0.003)
    state = load_checkpoint(last(tmp_path))["last_optimizer_state"]["state"]
    assert {entry["step"] for entry in state.values()} == {6}


# Three runs in one interpreter, because starting one on a GPU takes far longer than they do.
STOCK_THEN_WHOLE_THEN_RESUMED = """
import glob
common = list(sys.argv)
sys.argv = [*common, "--save-dir", "start", "--max-update", "2"]
main()
common += ["--user-dir", "lsaccel", "--dropout", "0.2", "--max-update", "8"]
sys.argv = [*common, "--save-dir", "whole", "--restore-file", "start/checkpoint_last.pt"]
sys.argv += ["--save-interval-updates", "4"]
main()
sys.argv = [*common, "--restore-file", *glob.glob("whole/checkpoint_*_4.pt")]
"""


@pytest.mark.gpu
def test_on_a_gpu_stock_fp16_is_continued_and_resuming_is_exact(corpus, tmp_path):
    flags = (*FP16, "--disable-validation")
    run = train(corpus, "parts", *flags, prelude=STOCK_THEN_WHOLE_THEN_RESUMED, cwd=tmp_path, gpu=True)
    assert column(run, "num_updates") == [*range(1, 9), *range(5, 9)]
    assert torch.equal(weights(last(tmp_path / "parts")), weights(last(tmp_path / "whole")))
