"""Two ranks on loopback, through fairseq-train."""

import os
import socket
import sys

import pytest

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
from tests.support.fairseq_runs import load_checkpoint, train

# An epoch has seven batches, so the second rank ends each on a dummy one.
RECIPE = ("--max-update", 6, "--clip-norm", 1, "--report-accuracy", "--share-decoder-input-output-embed")
SMALL_BUCKETS = ("--bucket-cap-mb", 0)
WATCH = """
    import hashlib
    from lsaccel.optim.reducer import GradientReducer

    @around(Trainer, "set_num_updates")
    def _(advance, trainer, count):
        values = torch.cat([p.detach().flatten().float().cpu() for p in trainer.get_model().parameters()])
        note("weights", hashlib.sha1(values.numpy().tobytes()).hexdigest())
        advance(trainer, count)

    @around(GradientReducer, "finish")
    def _(finish, reducer):
        note("early", len(reducer._in_flight))
        finish(reducer)
"""


def on_two_ranks(corpus, folder, *flags, also="", **options):
    run = train(corpus, folder, *LSACCEL, *RECIPE, *flags, ranks=2, prelude=script(WATCH, also), **options)
    first, second = (notes(rank, "weights") for rank in run.ranks)
    assert first == second and len(set(first)) == len(first) > 1
    return run


@pytest.fixture(scope="module")
def stock(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    run = train(corpus, folder, *RECIPE, ranks=2)
    assert run.updates[3]["update"] == 1 and run.updates[3]["wpb"] < 200
    return run, folder


@pytest.mark.parametrize(
    ("backend", "parts", "overlaps"),
    [
        ("pytorch_ddp", "model,criterion,optimizer", True),
        ("legacy_ddp", "model,criterion,optimizer", True),
        ("c10d", "model", True),
        ("pytorch_ddp", "criterion,optimizer", True),
        ("no_c10d", "model,optimizer", False),
    ],
)
def test_two_ranks_train_as_stocks_do(corpus, tmp_path, stock, backend, parts, overlaps):
    run = on_two_ranks(corpus, tmp_path, "--ddp-backend", backend, "--lsaccel-parts", parts, *SMALL_BUCKETS)
    assert [early > 0 for early in notes(run, "early")] == [overlaps] * 6
    assert_same_logs(run, stock[0])
    assert distance(weights(tmp_path), weights(stock[1])) < 1e-4


def test_the_fused_optimizer_alone_works_under_stocks_wrapper(corpus, tmp_path, stock):
    run = on_two_ranks(corpus, tmp_path, "--ddp-backend", "pytorch_ddp", "--lsaccel-parts", "optimizer")
    assert not notes(run, "early")
    assert_same_logs(run, stock[0])


def test_accumulated_gradients_are_reduced_once_an_update(corpus, tmp_path):
    flags = ("--update-freq", 3, "--max-update", 3)
    run = on_two_ranks(corpus, tmp_path / "ours", *flags, *SMALL_BUCKETS)
    assert len(notes(run, "early")) == 3 and all(notes(run, "early"))
    assert_same_logs(run, train(corpus, tmp_path / "stock", *RECIPE, *flags, ranks=2))


PATCHED_UPDATE = """
    from fairseq.optim import FairseqOptimizer
    around(FairseqOptimizer, "all_reduce_grads")(lambda reduce, *args: reduce(*args))
"""


@pytest.mark.parametrize(
    ("path", "also"),
    [((), ""), ((), PATCHED_UPDATE), (("--ddp-backend", "pytorch_ddp", "--lsaccel-parts", "optimizer"), "")],
    ids=["fused update", "patched update", "stock's wrapper"],
)
def test_real_batches_count_in_an_update_that_ends_on_a_dummy(corpus, tmp_path, path, also):
    """Stock leaves them out of the sample size and the log, though not out of the gradient."""
    flags = ("--max-update", 2, "--disable-validation")
    run = on_two_ranks(corpus, tmp_path / "two", *flags, *path, "--update-freq", 2, also=also)
    assert_same_logs(run, train(corpus, tmp_path / "one", *RECIPE, *flags, "--update-freq", 4))
    assert distance(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-4


def test_real_batches_count_in_a_block_update_that_ends_on_a_dummy(corpus, tmp_path):
    note_factor = """
        from fairseq.optim import FairseqBMUF

        @around(FairseqBMUF, "multiply_grads")
        def _(multiply, optimizer, factor):
            note("divisor", round(1 / float(factor)))
            multiply(optimizer, factor)

        @around(Trainer, "_prepare_sample")
        def _(prepare, trainer, sample, is_dummy=False):
            if not is_dummy:
                note("tokens", sample["ntokens"] if sample else 0)
            return prepare(trainer, sample, is_dummy)
    """
    flags = ("--use-bmuf", "--warmup-iterations", 0, "--distributed-world-size", 2, "--update-freq", 2)
    flags += ("--max-update", 2, "--disable-validation")
    second = train(corpus, tmp_path, *LSACCEL, *RECIPE, *flags, ranks=2, prelude=script(note_factor)).ranks[1]
    dummy, real = sorted(notes(second, "tokens")[-2:])
    assert dummy == 0 and notes(second, "divisor")[-1] == real


def test_a_tasks_own_step_may_use_no_sync_and_run_backward_unevenly(corpus, tmp_path):
    own_step = """
        def train_step(task, sample, model, *args, **kwargs):
            for _ in range(RANK):
                with model.no_sync():
                    FairseqTask.train_step(task, sample, model, *args, **kwargs)
            return FairseqTask.train_step(task, sample, model, *args, **kwargs)
        TranslationTask.train_step = train_step
    """
    run = on_two_ranks(corpus, tmp_path / "ours", also=own_step)
    assert_same_logs(run, train(corpus, tmp_path / "stock", *RECIPE, ranks=2, prelude=script(own_step)))


def test_a_tasks_own_step_reads_the_gradients_that_pytorchs_wrapper_shows(corpus, tmp_path):
    clipping = script("""
        def train_step(task, sample, model, *args, **kwargs):
            result = FairseqTask.train_step(task, sample, model, *args, **kwargs)
            note("norm", float(torch.nn.utils.clip_grad_norm_(model.parameters(), 20)))
            return result
        TranslationTask.train_step = train_step
    """)
    flags = ("--ddp-backend", "pytorch_ddp", "--update-freq", 2, "--max-update", 2, "--disable-validation")
    flags += ("--max-tokens", 120)  # no update has a dummy, after which stock divides by too few tokens
    ours = on_two_ranks(corpus, tmp_path / "ours", *flags, also=clipping + STAND_IN_GRAPHS)
    stock = train(corpus, tmp_path / "stock", *RECIPE, *flags, ranks=2, prelude=clipping)
    first, second = (notes(rank, "norm") for rank in ours.ranks)
    assert first[0] != second[0] and first[1::2] == second[1::2]  # averaged by an update's last batch
    assert first == pytest.approx(notes(stock, "norm"), rel=1e-4) and "model: fused (4 of 4" in ours.output
    assert distance(weights(tmp_path / "ours"), weights(tmp_path / "stock")) < 1e-4


HOOK = """
    @around(TranslationTask, "begin_epoch")
    def _(begin, task, epoch, model):
        if str(RANK) in os.environ["HOOKED_RANKS"]:
            model.decoder.layers[0].fc1.register_forward_hook(lambda *args: None)
"""


def test_ranks_may_take_different_paths(corpus, tmp_path, stock):
    assert_same_logs(on_two_ranks(corpus, tmp_path, *SMALL_BUCKETS, also=HOOK, env={"HOOKED_RANKS": "1"}), stock[0])


OVERFLOW_ON_ONE_RANK = """
    from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
    from lsaccel.engine.run.chain import Chain
    from lsaccel.engine.run.stage import TrainingStep
    calls = []
    @around(FusedOptimizer, "backward")
    def _(backward, optimizer, loss):
        calls.append(None)
        backward(optimizer, loss * (1e9 if RANK == 1 and len(calls) == 2 else 1))

    @around(Chain, "run")
    def _(run, chain, call):
        note("seed", call.seed)
        return run(chain, call)
"""


@pytest.mark.parametrize("gpu", DEVICES)
def test_ranks_draw_their_own_masks_and_share_an_overflow(corpus, tmp_path, gpu):
    flags = ("--fp16", "--fp16-init-scale", 4, "--dropout", 0.2, "--disable-validation", *SMALL_BUCKETS)
    run = on_two_ranks(corpus, tmp_path, *flags, also=OVERFLOW_ON_ONE_RANK, gpu=gpu)
    assert run.output.count("gradient overflow detected") == 1
    assert [update["loss_scale"] for update in run.updates] == [4, 2, 2, 2, 2, 2]
    first, second = (notes(rank, "seed") for rank in run.ranks)
    assert len(first) == 7 and not set(first) & set(second)


@pytest.mark.parametrize("failing_batch", [1, 3])
def test_one_rank_may_run_out_of_memory_while_buckets_are_in_flight(corpus, tmp_path, failing_batch):
    fail = f"""
        from lsaccel.blocks.model import Side
        calls = []
        @around(Side, "backward")
        def _(backward, side, *args):
            if side.stack.memory is not None:  # the decoder's buckets leave before the encoder's pass begins
                return backward(side, *args)
            calls.append(None)
            if RANK == 0 and len(calls) == {failing_batch}:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            return backward(side, *args)
    """
    run = on_two_ranks(corpus, tmp_path, *SMALL_BUCKETS, also=fail)
    assert run.output.count("attempting to recover from OOM") == 1
    assert len(run.losses) == 6 and all(5 < loss < 8 for loss in run.losses)


def test_the_fp16_hook_rounds_what_is_sent(corpus, tmp_path, stock):
    watch_types = """
        @around(torch.distributed, "all_reduce")
        def _(all_reduce, tensor, *args, **kwargs):
            if kwargs.get("async_op"):
                note("sent", str(tensor.dtype))
            return all_reduce(tensor, *args, **kwargs)
    """
    run = on_two_ranks(corpus, tmp_path, "--ddp-backend", "pytorch_ddp", "--ddp-comm-hook", "fp16", also=watch_types)
    assert notes(run, "sent") == ["torch.float16"] * 6  # the whole model fits in one bucket of the default size
    assert run.losses == pytest.approx(stock[0].losses, abs=0.003)


def test_unused_parameters_and_buffers_are_treated_as_by_pytorch_ddp(corpus, tmp_path):
    extend_model = """
        @around(TranslationTask, "build_model")
        def _(build, *args, **kwargs):
            model = build(*args, **kwargs)
            model.spare = torch.nn.Parameter(torch.full((3,), 1.0 + RANK))
            model.register_buffer("seen", torch.zeros(2))
            def count(module, inputs, output):
                if module.training:
                    note("seen", float(model.seen[0]))
                    model.seen += 1 + RANK
            model.decoder.register_forward_hook(count)
            return model
    """
    flags = ("--ddp-backend", "pytorch_ddp", "--find-unused-parameters", "--broadcast-buffers", "--weight-decay", 0.1)
    run = on_two_ranks(corpus, tmp_path / "ours", *flags, "--gradient-as-bucket-view", also=extend_model)
    stock = train(corpus, tmp_path / "stock", *RECIPE, *flags, ranks=2, prelude=script(extend_model))
    assert notes(run.ranks[1], "seen") == notes(stock.ranks[1], "seen") == [0, 1, 2, 3, 4, 5]
    assert weights(tmp_path / "ours")["spare"].tolist() == weights(tmp_path / "stock")["spare"].tolist() == [1, 1, 1]
    assert_same_logs(run, stock)


def test_frozen_parameters_and_a_criterions_own_parameters(corpus, tmp_path):
    alter = """
        from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion as Stock
        class Weighted(Stock):
            def forward(self, model, sample):
                loss, size, log = super().forward(model, sample)
                return loss * self.weight[0], size, log

        @around(TranslationTask, "build_criterion")
        def _(build, *args):
            criterion = build(*args)
            criterion.__class__, criterion.weight = Weighted, torch.nn.Parameter(torch.ones(1))
            return criterion

        @around(TranslationTask, "build_model")
        def _(build, *args, **kwargs):
            model = build(*args, **kwargs)
            model.encoder.layers[1].self_attn.k_proj.requires_grad_(False)
            return model
    """
    run = on_two_ranks(corpus, tmp_path / "ours", also=alter)
    assert_same_logs(run, train(corpus, tmp_path / "stock", *RECIPE, ranks=2, prelude=script(alter)))
    ours, stock = (load_checkpoint(tmp_path / name / "checkpoint_last.pt") for name in ("ours", "stock"))
    assert float(ours["criterion"]["weight"]) == pytest.approx(float(stock["criterion"]["weight"]), abs=1e-6)
    assert distance(ours["model"], stock["model"]) < 1e-4


def test_block_updates_are_left_to_fairseq(corpus, tmp_path):
    flags = (*RECIPE, "--use-bmuf", "--global-sync-iter", 2, "--warmup-iterations", 1, "--distributed-world-size", 2)
    ours, stock = (
        train(corpus, tmp_path / name, *plug, *flags, ranks=2) for name, plug in (("ours", LSACCEL), ("stock", ()))
    )
    assert_same_logs(ours, stock)
    assert distance(weights(tmp_path / "ours"), weights(tmp_path / "stock")) < 1e-4


def test_a_parameter_with_two_gradients_needs_legacy_ddp_as_in_stock(corpus, tmp_path):
    run_twice = """
        from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion as Stock
        @around(Stock, "forward")
        def _(forward, *args):
            loss, size, log = forward(*args)
            return loss + forward(*args)[0], size, log
    """
    flags = ("--checkpoint-activations", "--lsaccel-parts", "model")
    options = {"ranks": 2, "prelude": script(run_twice, HOOK), "env": {"HOOKED_RANKS": "0 1"}}
    assert len(train(corpus, tmp_path / "legacy", *LSACCEL, *flags, **options).losses) == 4
    run = train(corpus, tmp_path / "pytorch", *LSACCEL, *flags, "--ddp-backend", "pytorch_ddp", check=False, **options)
    assert run.returncode and "use --ddp-backend legacy_ddp" in run.stderr


def test_resuming_on_two_ranks_is_exact(corpus, tmp_path):
    flags = ("--dropout", 0.2, "--ddp-backend", "pytorch_ddp")
    on_two_ranks(corpus, tmp_path / "whole", *flags)
    for stop in (3, 6):
        on_two_ranks(corpus, tmp_path / "halves", *flags, "--max-update", stop)
    assert distance(weights(tmp_path / "halves"), weights(tmp_path / "whole")) == 0


def test_the_heartbeat_stops_a_job_that_hangs(corpus, tmp_path):
    hang = script("""
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        around(Trainer, "begin_valid_epoch")(lambda *args: time.sleep(60))
    """)
    run = train(corpus, tmp_path, *LSACCEL, "--heartbeat-timeout", 1, ranks=2, prelude=hang, check=False)
    assert run.returncode and "Killing job for not making progress" in run.output


@pytest.mark.parametrize(
    "flags",
    [
        *[("--ddp-backend", "slowmo"), ("--ddp-backend", "fully_sharded")],
        *[("--pipeline-model-parallel",), ("--model-parallel-size", "2")],
    ],
    ids=" ".join,
)
def test_sharding_is_refused_by_name(corpus, tmp_path, flags):
    run = train(corpus, tmp_path, *LSACCEL, *flags, check=False)
    assert run.returncode and f"lsaccel does not support {flags[0]}" in run.stderr


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


TWO_RANKS = ("--distributed-world-size", 2, "--distributed-backend", "gloo")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def test_fairseqs_own_spawn(corpus, tmp_path, stock):
    flags = (*TWO_RANKS, "--distributed-init-method", (tmp_path / "meeting").as_uri())
    one_process_a_card = "import torch\ntorch.cuda.device_count = lambda: 2"
    run = train(corpus, tmp_path, *LSACCEL, *RECIPE, *flags, prelude=one_process_a_card, env=LOOPBACK)
    assert "gradients are averaged from flat buffers" in run.output
    assert run.losses == pytest.approx(stock[0].losses, abs=0.0011)


def test_torchrun(corpus, tmp_path, stock):
    launcher = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher += ["-m", "fairseq_cli.train"]
    launch = f"from torch.distributed import run\nsys.exit(run.main({launcher} + sys.argv[1:]))"
    run = train(corpus, tmp_path, *LSACCEL, *RECIPE, *TWO_RANKS, prelude=launch, env=LOOPBACK)
    assert "gradients are averaged from flat buffers" in run.output
    assert run.losses == pytest.approx(stock[0].losses, abs=0.0011)


NOTE_GLOO_THREADS = """
    import atexit, pathlib

    def note_threads():
        names = [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        note("threads", names.count("pt_gloo_runloop"))

    atexit.register(note_threads)

    @around(Trainer, "begin_epoch")
    def _(begin, trainer, epoch):
        note_threads()
        begin(trainer, epoch)
"""


@pytest.mark.parametrize(
    ("flags", "idle_threads"),
    [
        ((), 0),
        (("--ddp-backend", "pytorch_ddp", "--lsaccel-parts", "optimizer"), 0),
        # torch's sharded optimizer keeps the default group as a default argument. fairseq trains over another.
        (("--zero-sharding", "os"), 2),
    ],
    ids=["flat buffers", "stock's wrapper", "sharded Adam"],
)
def test_the_threads_that_trained_end_before_python_does(corpus, tmp_path, flags, idle_threads):
    run = on_two_ranks(corpus, tmp_path, *flags, also=NOTE_GLOO_THREADS)
    for rank in run.ranks:
        *in_training, at_exit = notes(rank, "threads")
        assert set(in_training) == {4} and at_exit == idle_threads


def test_slurms_variables(corpus, tmp_path, stock):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!{sys.executable}\nprint('127.0.0.1')\n")
    scontrol.chmod(0o755)
    as_under_srun = """
        os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), SLURM_LOCALID=str(RANK))
        sys.argv += ["--distributed-port", os.environ.pop("MASTER_PORT")]
    """
    slurm = {"SLURM_STEP_NODELIST": "node", "SLURM_NNODES": 1, "SLURM_NTASKS_PER_NODE": 2}
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert_same_logs(on_two_ranks(corpus, tmp_path, *TWO_RANKS, also=as_under_srun, env=slurm | path), stock[0])


NOTE_REPLAYS = """
    from lsaccel.engine.run.stage import TrainingStep
    @around(TrainingStep, "__call__")
    def _(call, step, *args):
        result = call(step, *args)
        note("replays", step.replays)
        return result
"""


@pytest.mark.parametrize("gpu", DEVICES)
def test_two_gloo_ranks_reduce_between_the_segments_of_their_graphs(corpus, tmp_path, stock, gpu):
    flags, also = ("--ddp-backend", "pytorch_ddp", *SMALL_BUCKETS), script(NOTE_REPLAYS, "" if gpu else STAND_IN_GRAPHS)
    run = on_two_ranks(corpus, tmp_path, *flags, also=also, gpu=gpu)
    replays = notes(run, "replays")  # of training and of validation
    assert replays == list(range(1, len(replays) + 1)) and len(replays) > 6 and all(notes(run, "early"))
    assert run.losses == pytest.approx(stock[0].losses, abs=0.0011)
    assert distance(weights(tmp_path), weights(stock[1])) < 1e-4


@pytest.mark.gpu
def test_the_reducer_runs_over_nccl_on_one_rank(corpus, tmp_path):
    force = "from lsaccel.fairseq_ext.trainer import distributed\ndistributed.is_data_parallel = lambda trainer: True"
    flags = (*RECIPE, "--update-freq", 2)
    group = ("--distributed-init-method", (tmp_path / "meeting").as_uri(), "--distributed-no-spawn", *SMALL_BUCKETS)
    options = {"prelude": script(WATCH, NOTE_REPLAYS, force), "env": {"NCCL_SOCKET_IFNAME": "lo"}, "gpu": True}
    run = train(corpus, tmp_path / "nccl", *LSACCEL, *flags, *group, **options)
    assert notes(run, "replays")[-1] >= 6 and len(notes(run, "early")) == 6 and all(notes(run, "early"))
    assert run.losses == pytest.approx(train(corpus, tmp_path / "stock", *flags).losses, abs=0.0011)
    assert distance(weights(tmp_path / "nccl"), weights(tmp_path / "stock")) < 1e-4


def test_a_patched_train_step_still_gets_the_ranks_averaged(corpus, tmp_path, stock):
    patch = "around(Trainer, 'train_step')(lambda step, *args: step(*args))"
    assert_same_logs(on_two_ranks(corpus, tmp_path, also=patch), stock[0])
