"""Running out of memory, and NaN gradients, through fairseq-train."""

import re

import pytest

from tests.fairseq_ext.trainer_runs import DEVICES, LSACCEL, assert_same_logs, distance, notes, script, weights
from tests.support.fairseq_runs import load_checkpoint, train

FLAGS = ("--max-update", 6, "--update-freq", 2)
# Each script fails in the fourth batch, when the update already holds the gradients of one.
COUNT_BATCHES = """
    from lsaccel.fairseq_ext.trainer.update import Updater
    batches = []
    # A patch of fairseq's own step would keep lsaccel from running the whole step.
    @around(*((Updater, "_forward_and_backward") if "lsaccel" in sys.argv else (FairseqTask, "train_step")))
    def _(step, *args, **kwargs):
        batches.append(None)
        return step(*args, **kwargs)

    def fail_in_fourth(inner, *args, **kwargs):
        if len(batches) == 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return inner(*args, **kwargs)
"""


@pytest.fixture(scope="module")
def stock(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    prelude = script(COUNT_BATCHES, 'around(torch.Tensor, "backward")(fail_in_fourth)')
    return train(corpus, folder, *FLAGS, prelude=prelude), folder


@pytest.mark.parametrize("place", ['passes, "Loss"', 'passes.Side, "backward"'], ids=["forward", "backward"])
def test_an_update_that_runs_out_of_memory_is_skipped_as_in_stock(corpus, tmp_path, stock, place):
    prelude = script(COUNT_BATCHES, f"from lsaccel.engine.run import passes\naround({place})(fail_in_fourth)")
    run = train(corpus, tmp_path, *LSACCEL, *FLAGS, prelude=prelude)
    assert run.output.count("attempting to recover from OOM") == 1
    assert_same_logs(run, stock[0])
    assert distance(weights(tmp_path), weights(stock[1])) < 1e-4


@pytest.mark.gpu
def test_running_out_of_memory_during_capture_skips_one_update(corpus, tmp_path, stock):
    exhaust = """
        from lsaccel.blocks.model import Side
        from lsaccel.engine.run.stage import TrainingStep
        @around(TrainingStep, "__call__")
        def _(call, step, *args):
            if len(batches) == 4:
                step.reset()
            result = call(step, *args)
            note("replays", step.replays)
            return result

        @around(Side, "backward")
        def _(backward, side, *args):
            for part in backward(side, *args):
                if len(batches) == 4 and side.stack.memory is None:
                    note("capturing", torch.cuda.is_current_stream_capturing())
                    torch.empty(1 << 42, device="cuda")
                yield part
    """
    run = train(corpus, tmp_path, *LSACCEL, *FLAGS, prelude=script(COUNT_BATCHES, exhaust), gpu=True)
    assert notes(run, "capturing") == [True]
    assert run.output.count("attempting to recover from OOM") == 1
    assert notes(run, "replays")[:6] == [1, 2, 3, 4, 5, 6]
    assert run.losses == pytest.approx(stock[0].losses, abs=0.0011)
    assert distance(weights(tmp_path), weights(stock[1])) < 1e-4


POISON = """
    @around(Trainer, "set_num_updates")
    def _(advance, trainer, count):
        if count == 2:
            trainer.get_model().decoder.layers[1].fc1.bias.data[0] = float("nan")
        advance(trainer, count)
"""


@pytest.mark.parametrize("gpu", DEVICES)
def test_nan_gradients_reach_fairseqs_report(corpus, tmp_path, gpu):
    run = train(corpus, tmp_path, *LSACCEL, "--activation-fn", "gelu", prelude=script(POISON), check=False, gpu=gpu)
    assert run.returncode and len(run.updates) == 2
    assert "FloatingPointError: gradients are Nan/Inf" in run.stderr
    assert "NaN detected in output of decoder.layers.1.fc1" in run.output
    assert re.search("NaN detected in output of .*, backward", run.output)
    assert "Detected nan/inf grad norm" in run.output
    saved = load_checkpoint(tmp_path / "crash.pt")["model"]
    assert [name for name, tensor in saved.items() if tensor.numel() > 1 and tensor.isnan().any()] == [
        "decoder.layers.1.fc1.bias"
    ]


def test_in_fp16_the_report_comes_when_the_loss_scale_is_spent(corpus, tmp_path):
    flags = ("--fp16", "--fp16-init-scale", 4, "--min-loss-scale", 1, "--activation-fn", "gelu")
    run = train(corpus, tmp_path, *LSACCEL, *flags, prelude=script(POISON), check=False)
    assert run.returncode and run.output.count("gradient overflow detected") == 1
    assert "FloatingPointError: Minimum loss scale reached" in run.stderr
    assert "NaN detected in output of decoder.layers.1.fc1" in run.output
