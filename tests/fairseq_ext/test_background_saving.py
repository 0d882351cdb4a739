"""Checkpoints that are written while training goes on: their content, their order, and kills and failures."""

import argparse
import itertools
import os
import signal
import threading
import zipfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.saving import archive, writer
from lsaccel.fairseq_ext.checkpoint.saving.plan import Plan, Position, Series, plan_save
from lsaccel.fairseq_ext.checkpoint.saving.snapshot import Snapshot, UnusualTensorError
from lsaccel_startup.fairseq_repairs.checkpoints import load_safely
from tests.fairseq_ext.optimizer_runs import FP16, LSACCEL, column, last, weights
from tests.support.fairseq_runs import load_checkpoint, train


def written(snapshot, path):
    with ThreadPoolExecutor(2) as pool:
        path.write_bytes(b"".join(chunk.result() for chunk in snapshot.content(pool)))
    return path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_snapshot_is_what_stock_saves_and_outlives_changes(tmp_path, device, monkeypatch):
    monkeypatch.setattr("lsaccel.fairseq_ext.checkpoint.saving.snapshot._CHUNK_BYTES", 9000)
    flat, snapshot = torch.randn(3000, device=device), Snapshot()
    for rows in (5, 5, 7):  # the buffer is used again, and then outgrown
        model = OrderedDict(slice=flat[1 : 1 + rows], transposed=flat[:60].view(6, 10).t(), scalar=flat[7])
        model._metadata = {"": {"version": 1}}
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool):
            model[str(dtype)] = (flat.abs() * 9).to(dtype)
        model.update(empty=flat[:0], expanded=flat[:1].expand(2, 3), parameter=torch.nn.Parameter(flat[:4]))
        state = {"model": model, "cfg": argparse.Namespace(lr=[0.1]), "counts": np.arange(3)}
        expected = {name: value.detach().cpu().clone() for name, value in model.items()}
        snapshot.take(state)
        flat.add_(1), state["cfg"].lr.append(2), state["counts"].fill(9)

        path = written(snapshot, tmp_path / "state.pt")
        with zipfile.ZipFile(path) as file:
            assert file.testzip() is None
        for loaded in (load_safely(path), load_safely(path, mmap=True)):
            assert (loaded["cfg"].lr, loaded["counts"].tolist()) == ([0.1], [0, 1, 2])
            assert loaded["model"]._metadata == model._metadata and list(loaded["model"]) == list(model)
            for name, value in loaded["model"].items():
                widened = expected[name].float() if "float16" in name else expected[name]
                torch.testing.assert_close(value, widened, rtol=0, atol=0)
                assert value.untyped_storage().nbytes() == value.nbytes


def test_records_beyond_four_gigabytes_are_found(tmp_path):
    hole, small = archive.lay_out([("data/0", 2**32 + 5), ("version", 2)])
    with open(tmp_path / "sparse.pt", "wb") as file:
        file.write(archive.header(hole, 0))
        file.seek(small.header)
        checksum = zipfile.crc32(b"3\n")
        file.write(archive.header(small, checksum) + b"3\n" + archive.directory([hole, small], [0, checksum]))
    with zipfile.ZipFile(tmp_path / "sparse.pt") as file:
        assert (file.getinfo("archive/data/0").file_size, file.read("archive/version")) == (2**32 + 5, b"3\n")
    assert torch._C.PyTorchFileReader(str(tmp_path / "sparse.pt")).get_record("version") == b"3\n"


def test_a_sparse_tensor_is_left_to_torch():
    with pytest.raises(UnusualTensorError, match="sparse"):
        Snapshot().take([torch.eye(2).to_sparse()])


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"keep_last_epochs": 2, "keep_best_checkpoints": 2, "save_interval_updates": 2, "keep_interval_updates": 1},
        {"keep_best_checkpoints": 3, "maximize_best_checkpoint_metric": True, "best_checkpoint_metric": "bleu"},
        {"save_interval_updates": 1, "keep_interval_updates": 2, "keep_interval_updates_pattern": 4},
        {"no_last_checkpoints": True, "save_interval": 2, "checkpoint_suffix": "-a", "keep_last_epochs": 1},
        {"no_epoch_checkpoints": True},
    ],
)
def test_the_folder_is_stocks_after_every_save(tmp_path, flags, monkeypatch):
    stock, ours = (CheckpointConfig(save_dir=str(tmp_path / name), **flags) for name in ("stock", "ours"))
    os.mkdir(ours.save_dir)
    monkeypatch.setattr(checkpoint_utils.save_checkpoint, "best", None, raising=False)  # to remove it afterwards
    del checkpoint_utils.save_checkpoint.best
    background = writer.Writer()
    for updates, score in enumerate([None, 5, 4, 4, 6, None, 3.5, 7, 4, 2, 2, 9, 8, 1, 9], start=1):
        epoch, end = (updates + 2) // 3, updates % 3 == 0
        trainer = SimpleNamespace(
            data_parallel_rank=0,
            should_save_checkpoint_on_current_rank=True,
            checkpoint_suffix=stock.checkpoint_suffix,
            consolidate_optimizer=lambda: None,
            get_num_updates=lambda updates=updates: updates,
            save_checkpoint=lambda path, extra, updates=updates: torch.save(updates, path),
        )
        iterator = SimpleNamespace(epoch=epoch, end_of_epoch=lambda end=end: end, state_dict=dict)
        checkpoint_utils.save_checkpoint(stock, trainer, iterator, score)
        best = getattr(checkpoint_utils.save_checkpoint, "best", None)
        plan = plan_save(ours, ours.checkpoint_suffix, Position(epoch, updates, end, score, best))
        if plan.paths:
            background.start(updates, plan, lambda: None)
            background.wait()
        assert contents(ours.save_dir) == contents(stock.save_dir)


def contents(folder):
    return {path.name: torch.load(path) for path in Path(folder).glob("*.pt")}


def epoch_plan(folder, epoch):
    paths = [str(folder / f"checkpoint{name}.pt") for name in (epoch, "_best", "_last")]
    return Plan(str(folder), paths, [Series(r"checkpoint(\d+)\.pt", keep=1)])


def test_every_copy_is_on_the_disk_before_any_file_is_replaced_and_pruning_comes_last(tmp_path, monkeypatch):
    background, moments = writer.Writer(), []
    background.start(1, epoch_plan(tmp_path, 1), lambda: None)
    background.wait()
    monkeypatch.setattr(os, "fsync", lambda descriptor: moments.append(os.fstat(descriptor).st_ino))
    for stock in (os.replace, os.remove):

        def step(*args, stock=stock):
            stock(*args)
            moments.append(contents(tmp_path))

        monkeypatch.setattr(os, stock.__name__, step)
    background.start(2, epoch_plan(tmp_path, 2), lambda: moments.append("reported"))
    background.wait()
    old, new = {"checkpoint1.pt": 1}, {"checkpoint2.pt": 2}
    assert [moment for moment in moments if not isinstance(moment, int)] == [
        {**old, **new, "checkpoint_best.pt": 1, "checkpoint_last.pt": 1},
        {**old, **new, "checkpoint_best.pt": 2, "checkpoint_last.pt": 1},
        {**old, **new, "checkpoint_best.pt": 2, "checkpoint_last.pt": 2},
        {**new, "checkpoint_best.pt": 2, "checkpoint_last.pt": 2},
        "reported",
    ]
    flushed_first = set(itertools.takewhile(lambda moment: isinstance(moment, int), moments))
    assert flushed_first == {path.stat().st_ino for path in tmp_path.iterdir()} and len(flushed_first) == 3
    assert moments[-3] == tmp_path.stat().st_ino  # the new names, before the old file goes


def test_fairseqs_own_saving_flushes_each_file_before_it_replaces_another(tmp_path, monkeypatch):
    flushed, replace, first, second = [], os.replace, str(tmp_path / "first.pt"), str(tmp_path / "second.pt")
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda old, new: os.stat(old).st_ino in flushed and replace(old, new))
    checkpoint_utils.torch_persistent_save(1, first)
    checkpoint_utils.PathManager.copy(first, second, overwrite=True)
    assert flushed == [os.stat(path).st_ino for path in (first, tmp_path, second, tmp_path)]


def test_a_second_save_waits_for_the_first(tmp_path, monkeypatch):
    disk, stock_write, background = threading.Event(), writer._write, writer.Writer()
    monkeypatch.setattr(writer, "_write", lambda *args: disk.wait(60) and stock_write(*args))
    value = torch.ones(1)
    background.start(value, Plan(str(tmp_path), [str(tmp_path / "1.pt")], []), lambda: None)
    value += 1
    second = threading.Thread(
        target=background.start, args=(value, Plan(str(tmp_path), [str(tmp_path / "2.pt")], []), lambda: None)
    )
    second.start()
    second.join(0.1)
    assert second.is_alive() and not contents(tmp_path)
    disk.set(), second.join(), background.wait()
    assert contents(tmp_path) == {"1.pt": 1, "2.pt": 2}


def test_one_failed_copy_leaves_the_folder_as_it_was(tmp_path):
    background = writer.Writer()
    background.start(1, epoch_plan(tmp_path, 1), lambda: None)
    background.wait()
    (tmp_path / "checkpoint_best.pt.tmp").mkdir()
    before = set(tmp_path.iterdir())
    background.start(2, epoch_plan(tmp_path, 2), pytest.fail)
    with pytest.raises(UserError, match=r"checkpoint_best\.pt: Is a directory"):
        background.wait()
    assert set(tmp_path.iterdir()) == before and set(contents(tmp_path).values()) == {1}


RUN = (*LSACCEL, *FP16, "--dropout", 0.2, "--max-update", 6, "--save-interval-updates", 2, "--keep-interval-updates", 1)
RUN += ("--disable-validation", "--store-ema")

KILL = """
import os, signal
from lsaccel.fairseq_ext.checkpoint.saving import writer
calls, stock = [], {owner}.{name}

def step(path, *rest):
    calls.append(str(path))
    if sum({chosen!r} in call for call in calls) == {count}:
        {before}
        os.kill(os.getpid(), signal.SIGKILL)
    stock(path, *rest)

{owner}.{name} = step
"""


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return train(corpus, folder, *RUN), folder


@pytest.mark.parametrize(
    ("owner", "name", "chosen", "count", "before", "saved"),
    [
        pytest.param("writer", "_write", "_last", 2, "stock(path, rest[0][:1])", 2, id="while-writing"),
        pytest.param("os", "replace", "_last", 2, "pass", 2, id="between-renames"),
        pytest.param("os", "remove", "_2.pt", 2, "pass", 4, id="before-pruning"),
    ],
)
def test_a_killed_run_resumes_exactly(corpus, whole, tmp_path, owner, name, chosen, count, before, saved):
    prelude = KILL.format(owner=owner, name=name, chosen=chosen, count=count, before=before)
    assert train(corpus, tmp_path, *RUN, prelude=prelude, check=False).returncode == -signal.SIGKILL
    assert all(load_checkpoint(path)["model"] for path in tmp_path.glob("*.pt"))
    resumed = train(corpus, tmp_path, *RUN)
    assert resumed.losses == whole[0].losses[saved:]
    assert torch.equal(weights(last(tmp_path)), weights(last(whole[1])))
    assert not list(tmp_path.glob("*.tmp"))


# The save of update 2 is held back until update 3 has changed the weights, and the last until training has ended.
SLOW_DISK = """
import threading, time
from fairseq.trainer import Trainer
from lsaccel.fairseq_ext.checkpoint.saving import writer
trained_on, stock_set, stock_write = threading.Event(), Trainer.set_num_updates, writer._write
Trainer.set_num_updates = lambda trainer, count: (count < 3 or trained_on.set(), stock_set(trainer, count))
writer._write = lambda *args: trained_on.wait(60) and (time.sleep(0.3), stock_write(*args))
"""


def test_two_ranks_train_on_during_a_save_and_wait_for_the_last(corpus, tmp_path):
    flags = (*LSACCEL, *FP16, "--dropout", 0.2, "--max-tokens", 60, "--save-interval-updates", 2)
    slow = train(corpus, tmp_path / "slow", *flags, ranks=2, prelude=SLOW_DISK)
    assert "Saved checkpoint" not in slow.ranks[1].output
    names = {"checkpoint_1_2.pt", "checkpoint_1_4.pt", "checkpoint_best.pt", "checkpoint_last.pt"}
    assert {path.name for path in (tmp_path / "slow").glob("checkpoint*")} == names
    start = ("--restore-file", tmp_path / "slow" / "checkpoint_1_2.pt")
    resumed = train(corpus, tmp_path / "resumed", *flags, *start, ranks=2)
    assert torch.equal(weights(last(tmp_path / "resumed")), weights(last(tmp_path / "slow")))
    assert resumed.records("valid")[-1]["valid_best_loss"] == slow.records("valid")[-1]["valid_best_loss"]


ONE_SAVE_ON_A_SMALL_DISK = """
import resource
from fairseq.trainer import Trainer
resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))
stock = Trainer.set_num_updates

def set_num_updates(trainer, count):
    trainer.cfg.checkpoint.save_interval_updates = 2 * (count == 2)
    stock(trainer, count)

Trainer.set_num_updates = set_num_updates
"""


@pytest.mark.parametrize("updates", [2, 900], ids=["last-save", "mid-run"])
def test_a_failed_write_stops_the_run_with_its_cause(corpus, tmp_path, updates):
    flags = (*LSACCEL, "--max-update", updates, "--save-interval", 999, "--disable-validation")
    run = train(corpus, tmp_path, *flags, prelude=ONE_SAVE_ON_A_SMALL_DISK, check=False)
    assert run.returncode == 1 and "checkpoint_1_2.pt: File too large" in run.stderr.splitlines()[-1]
    assert column(run, "num_updates")[-1] < 100 and not list(tmp_path.glob("checkpoint*"))


OWN_SAVING = """
from fairseq_cli import train as cli

class Trainer(cli.Trainer):
    def save_checkpoint(self, filename, extra_state):
        super().save_checkpoint(filename, {**extra_state, "mine": 1})

cli.Trainer = Trainer
"""

PATCHED_SAVING = """
from fairseq.trainer import Trainer
stock = Trainer.save_checkpoint
Trainer.save_checkpoint = lambda trainer, filename, extra_state: stock(trainer, filename, {**extra_state, "mine": 1})
"""

READ_AFTER_SAVING = """
import functools, torch
from fairseq import checkpoint_utils
from lsaccel.fairseq_ext import activate
{before}
stock = checkpoint_utils.save_checkpoint

@functools.wraps(stock)
def save_checkpoint(cfg, *rest):
    stock(cfg, *rest)
    path = cfg.save_dir + "/checkpoint_last.pt"
    state = torch.load(path, weights_only=False)
    state["extra_state"]["mine"] = 1
    torch.save(state, path)

checkpoint_utils.save_checkpoint = save_checkpoint
"""

OWN_LOOP = READ_AFTER_SAVING.format(before="activate()").replace(
    "checkpoint_utils.save_checkpoint = save_checkpoint",
    """
from fairseq_cli import train as cli
def validate_and_save(cfg, trainer, task, batches, *rest):
    save_checkpoint(cfg.checkpoint, trainer, batches, None)
    return [None], True
cli.validate_and_save = validate_and_save
""",
)


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        pytest.param(OWN_SAVING, "Trainer overrides save_checkpoint", id="subclass"),
        pytest.param(PATCHED_SAVING, "save_checkpoint was patched", id="patched-class"),
        pytest.param(READ_AFTER_SAVING.format(before=""), "save_checkpoint was patched", id="patched-before"),
        pytest.param(READ_AFTER_SAVING.format(before="activate()"), "save_checkpoint was patched", id="patched-after"),
        pytest.param(OWN_LOOP, "other code than fairseq's training loop", id="own-loop"),
    ],
)
def test_a_users_own_saving_runs_and_finds_the_files(corpus, tmp_path, prelude, reason):
    assert reason in train(corpus, tmp_path, *LSACCEL, "--max-update", 1, prelude=prelude).output
    assert load_checkpoint(last(tmp_path))["extra_state"]["mine"] == 1
