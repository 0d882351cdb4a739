"""The training loop, through fairseq-train."""

import re

import pytest
import torch

from tests.fairseq_ext.trainer_runs import (
    DEVICES,
    LSACCEL,
    STAND_IN_GRAPHS,
    assert_same_logs,
    distance,
    notes,
    script,
    weights,
)
from tests.support.fairseq_runs import load_checkpoint, make_corpus, train

RECIPE = (
    *("--max-update", 10, "--update-freq", 2, "--clip-norm", 1.1, "--report-accuracy", "--label-smoothing", 0.1),
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 3, "--store-ema", "--ema-decay", 0.5, "--log-interval", 2),
)
NOTE_LOOP = """
    @around(Trainer, "begin_valid_epoch")
    def _(begin, trainer, *args):
        result = begin(trainer, *args)
        note("loop", type(trainer).__name__)
        return result
"""


@pytest.fixture(scope="module")
def stock(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return train(corpus, folder, *RECIPE, "--tensorboard-logdir", folder / "board"), folder


@pytest.mark.parametrize("parts", ["model,criterion,optimizer", "model,criterion", "optimizer"])
def test_logs_weights_and_ema_are_stocks(corpus, tmp_path, stock, parts):
    flags = ("--lsaccel-parts", parts, "--num-workers", 1)
    run = train(corpus, tmp_path, *LSACCEL, *RECIPE, *flags, prelude=script(NOTE_LOOP))
    assert set(notes(run, "loop")) == {"FusedTrainer"}
    clipped = [update["clip"] for update in run.updates]
    assert min(clipped) < 100 and max(clipped) > 0  # the limit lies among the norms
    assert_same_logs(run, stock[0])
    ours, expected = (load_checkpoint(folder / "checkpoint_last.pt") for folder in (tmp_path, stock[1]))
    assert distance(ours["model"], expected["model"]) < 1e-4
    assert distance(ours["extra_state"]["ema"], expected["extra_state"]["ema"]) < 1e-4
    assert ours["extra_state"]["train_iterator"] == expected["extra_state"]["train_iterator"]


def test_text_and_tensorboard_logs_have_stocks_keys(corpus, tmp_path, stock):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = ("--tensorboard-logdir", tmp_path / "board", "--log-format", "simple")
    run = train(corpus, tmp_path, *LSACCEL, *RECIPE, *flags)
    line = next(line for line in run.stdout.splitlines() if "| train_inner |" in line)
    assert re.findall(r"(\w+)=", line) == list(stock[0].updates[0])[2:]
    ours, expected = (
        reader.EventAccumulator(str(folder / "board" / "train_inner")).Reload() for folder in (tmp_path, stock[1])
    )
    assert ours.Tags()["scalars"] == expected.Tags()["scalars"]
    for key in ("loss", "gnorm", "clip", "lr", "accuracy"):
        got, wanted = ([event.value for event in board.Scalars(key)] for board in (ours, expected))
        assert len(got) == 5 and got == pytest.approx(wanted, rel=1e-3)


def test_a_run_with_nothing_fused_keeps_stocks_loop(corpus, tmp_path, stock):
    prelude = script(NOTE_LOOP)
    run = train(corpus, tmp_path, *LSACCEL, *RECIPE, "--lsaccel-parts", "none", prelude=prelude)
    assert set(notes(run, "loop")) == {"Trainer"}
    assert distance(weights(tmp_path), weights(stock[1])) == 0


def test_overflows_are_skipped_and_logged_as_in_stock(corpus, tmp_path):
    overflow_twice = script("""
        calls = []
        @around(FairseqTask, "train_step")
        def _(step, task, sample, model, *args, **kwargs):
            result = step(task, sample, model, *args, **kwargs)
            calls.append(None)
            if len(calls) in (2, 4):
                model.decoder.layers[0].fc1.weight.grad[0, 0] = float("inf")
            return result
    """)
    flags = ("--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", 8, "--fp16-scale-window", 3, "--max-update", 7)
    ours, stock = (
        train(corpus, tmp_path / name, *plug, *flags, prelude=overflow_twice)
        for name, plug in (("ours", LSACCEL), ("stock", ()))
    )
    assert ours.output.count("gradient overflow detected") == stock.output.count("gradient overflow detected") == 2
    for key in ("update", "num_updates", "wpb", "loss_scale"):
        assert [update[key] for update in ours.updates] == [update[key] for update in stock.updates]
    assert ours.losses == pytest.approx(stock.losses, abs=0.01)


def test_a_tasks_own_steps_and_metrics_run(corpus, tmp_path):
    own_task = script("""
        from fairseq import metrics

        def train_step(task, sample, *args, **kwargs):
            sample["net_input"]["src_tokens"][:, -1] = 5
            return FairseqTask.train_step(task, sample, *args, **kwargs)

        def optimizer_step(task, optimizer, model, update_num):
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)  # they have been divided by the sample size
            if update_num != 1:
                optimizer.step()

        def reduce_metrics(task, logs, criterion):
            FairseqTask.reduce_metrics(task, logs, criterion)
            metrics.log_scalar("root", sum(log["loss"] for log in logs).sqrt().item(), round=3)

        for name in os.environ["OWN"].split():
            setattr(TranslationTask, name, globals()[name])
    """)
    for own in ("train_step reduce_metrics", "optimizer_step"):
        ours, stock = (
            train(corpus, tmp_path / own / name, *plug, prelude=own_task, env={"OWN": own})
            for name, plug in (("ours", LSACCEL), ("stock", ()))
        )
        assert_same_logs(ours, stock)
        assert distance(weights(tmp_path / own / "ours"), weights(tmp_path / own / "stock")) < 1e-4


def test_adam_and_the_next_batch_come_before_the_one_wait(corpus, tmp_path):
    prelude = script("""
        from lsaccel.fairseq_ext import criterion
        from lsaccel.fairseq_ext.trainer import fused_optimizer as optimizer_fused
        from lsaccel.engine.run.stage import TrainingStep
        fused = optimizer_fused.FusedOptimizer
        for owner, name in [(criterion, "pack_batch"), (TrainingStep, "__call__"), (fused, "launch_update"),
                            (fused, "finish_update"), (fused, "step")]:
            around(owner, name)(lambda inner, *a, name=name, **k: (note("call", name), inner(*a, **k))[1])
    """)
    run = train(corpus, tmp_path, *LSACCEL, "--disable-validation", "--max-update", 3, prelude=prelude)
    assert notes(run, "call") == ["pack_batch", *["__call__", "launch_update", "pack_batch", "finish_update"] * 3]


def test_a_batch_that_was_fetched_ahead_is_not_lost_on_resuming(corpus, tmp_path):
    flags = (*LSACCEL, "--dropout", 0.2, "--update-freq", 2, "--num-workers", 1)
    whole = train(corpus, tmp_path / "whole", *flags, "--max-update", 6)
    halves = [train(corpus, tmp_path / "halves", *flags, "--max-update", stop) for stop in (2, 6)]
    assert halves[0].losses + halves[1].losses == whole.losses
    assert distance(weights(tmp_path / "halves"), weights(tmp_path / "whole")) == 0


@pytest.mark.parametrize("gpu", DEVICES)
def test_bf16_trains_without_a_tpu(corpus, tmp_path, stock, gpu):
    prelude = script("""
        @around(Trainer, "begin_epoch")
        def _(begin, trainer, epoch):
            weight = next(trainer.model.parameters())
            note("weight", [str(weight.dtype), weight.is_cuda])
            begin(trainer, epoch)
    """)
    run = train(corpus, tmp_path, *LSACCEL, *RECIPE, "--bf16", prelude=prelude, gpu=gpu)
    assert notes(run, "weight")[0] == ["torch.bfloat16", gpu]
    assert run.losses == pytest.approx(stock[0].losses, abs=0.03)


def test_tpu_still_asks_for_a_tpu(corpus, tmp_path):
    run = train(corpus, tmp_path, *LSACCEL, "--bf16", "--tpu", check=False)
    assert run.returncode and "xm" in run.stderr


@pytest.mark.parametrize("gpu", DEVICES)
def test_uneven_micro_batches_give_the_gradient_of_their_union(tmp_path, gpu):
    data = make_corpus(tmp_path / "data", pairs=120, longest=24)
    prelude = script("""
        from lsaccel.engine.batch.packing import capacity_for
        from lsaccel.engine.run.stage import TrainingStep
        @around(TrainingStep, "__call__")
        def _(call, step, batch, kept):
            note("capacity", capacity_for(batch.target.packing.rows))
            result = call(step, batch, kept)
            note("replays", step.replays)
            return result

        @around(Trainer, "set_num_updates")
        def _(advance, trainer, count):
            gradients = {name: p.grad for name, p in trainer.get_model().named_parameters() if p.grad is not None}
            torch.save(gradients, os.path.join(trainer.cfg.checkpoint.save_dir, "gradients.pt"))
            advance(trainer, count)
    """)
    # One update an epoch, with the weights held still, so the second update's gradient is that of the whole corpus.
    flags = (*LSACCEL, "--max-update", 2, "--lr", 1e-30, "--disable-validation", "--share-all-embeddings")
    flags += ("--update-freq", 100, "--required-batch-size-multiple", 1)
    cases = {"union": ("--max-tokens", 10_000), "pieces": ("--max-tokens", 104)}
    cases["plain"] = (*cases["pieces"], "--lsaccel-no-graphs")
    prelude += "" if gpu else STAND_IN_GRAPHS
    runs = {
        name: train(data, tmp_path / name, *flags, *more, prelude=prelude, gpu=gpu and name != "union")
        for name, more in cases.items()
    }
    gradients = {name: torch.load(tmp_path / name / "gradients.pt", map_location="cpu") for name in cases}
    sizes = notes(runs["pieces"], "capacity")
    assert len(notes(runs["union"], "capacity")) == 2 and len(sizes) >= 2 * 16
    assert any(a == c != b for a, b, c in zip(sizes, sizes[1:], sizes[2:], strict=False))
    assert distance(gradients["pieces"], gradients["union"]) < 1e-5
    assert runs["pieces"].losses == pytest.approx(runs["union"].losses, abs=0.0011)
    assert (notes(runs["pieces"], "replays")[-1], notes(runs["plain"], "replays")[-1]) == (len(sizes), 0)
    assert distance(gradients["pieces"], gradients["plain"]) < 1e-6


@pytest.mark.parametrize("gpu", DEVICES)
def test_a_seed_repeats_a_run_and_every_batch_gets_its_own_mask(corpus, tmp_path, gpu):
    prelude = script("""
        from lsaccel.engine.run.chain import Chain
        @around(Chain, "run")
        def _(run, chain, call):
            note("seed", call.seed)
            return run(chain, call)
    """)
    flags = (*LSACCEL, "--dropout", 0.3, "--attention-dropout", 0.1, "--update-freq", 2, "--disable-validation")
    first, again, other = (
        train(corpus, tmp_path / name, *flags, "--seed", seed, prelude=prelude, gpu=gpu and name != "other")
        for name, seed in (("first", 1), ("again", 1), ("other", 50))
    )
    assert first.losses == again.losses != other.losses
    assert distance(weights(tmp_path / "first"), weights(tmp_path / "again")) == 0
    seeds = notes(first, "seed") + notes(other, "seed")
    assert len(set(seeds)) == len(seeds) >= 14


@pytest.mark.gpu
def test_gb_free_counts_the_graphs_pools(tmp_path):
    data = make_corpus(tmp_path / "data", pairs=2000, words=8000, longest=40)
    prelude = script("""
        @around(Trainer, "begin_epoch")
        def _(begin, trainer, epoch):
            note("total", trainer.cuda_env.total_memory_in_GB)
            begin(trainer, epoch)
    """)
    flags = (*LSACCEL, "--max-tokens", 16_000, "--max-update", 16, "--disable-validation", "--no-save")
    used = []
    for more in ((), ("--lsaccel-no-graphs",)):
        run = train(data, tmp_path, *flags, *more, prelude=prelude, gpu=True)
        used.append(notes(run, "total")[0] - min(update["gb_free"] for update in run.updates[8:]))
    assert used[1] > 0.4
    assert used[1] - 0.15 < used[0] < 2 * used[1]


@pytest.mark.parametrize("owner", [None, "Trainer.zero_grad", "FairseqTask.train_step"])
def test_the_forward_pass_starts_ahead_unless_other_code_may_change_the_weights(corpus, tmp_path, owner):
    shrinks = f"""
        if {owner is not None}:
            @around({str(owner).split(".")[0]}, "{str(owner).split(".")[-1]}")
            def _(method, owner, *args, **kwargs):
                (kwargs.get("model") or owner.model).decoder.layers[0].fc1.weight.data *= 0.5
                return method(owner, *args, **kwargs)
    """
    watches = """
        from lsaccel.engine.run.stage import TrainingStep
        @around(TrainingStep, "__call__")
        def _(call, step, *args):
            note("ahead", step._ahead is not None)
            return call(step, *args)
    """
    flags = ("--max-update", 6, "--log-interval", 1)
    ours = train(corpus, tmp_path / "ours", *LSACCEL, *flags, prelude=script(STAND_IN_GRAPHS, shrinks, watches))
    assert any(notes(ours, "ahead")) == (owner is None)
    assert_same_logs(ours, train(corpus, tmp_path / "stock", *flags, prelude=script(shrinks)))


def test_clipping_that_is_patched_on_the_trainers_class_runs(corpus, tmp_path):
    prelude = script("""
        @around(Trainer, "clip_grad_norm")
        def _(clip, trainer, limit):
            return clip(trainer, limit) * 2
    """)
    flags = ("--max-update", 2, "--log-interval", 1)
    ours = train(corpus, tmp_path / "ours", *LSACCEL, *flags, prelude=prelude)
    assert_same_logs(ours, train(corpus, tmp_path / "stock", *flags, prelude=prelude))


def test_a_loop_that_edits_batches_after_they_were_packed_trains_on_its_edits(corpus, tmp_path):
    prelude = script("""
        from fairseq_cli import train as cli
        class Masking(Trainer):
            def train_step(self, samples):
                inputs = samples[0]["net_input"]
                if self.get_num_updates() % 2:
                    inputs["src_tokens"].numpy()[:, -1] = 3
                else:
                    inputs["prev_output_tokens"] = inputs["prev_output_tokens"].clamp(max=3)
                return super().train_step(samples)
        cli.Trainer = Masking
    """)
    ours, stock = (
        train(corpus, tmp_path, *flags, "--no-save", "--disable-validation", prelude=prelude) for flags in (LSACCEL, ())
    )
    assert "run as one step" in ours.output
    assert_same_logs(ours, stock)
