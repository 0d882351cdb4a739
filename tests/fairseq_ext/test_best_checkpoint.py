"""Which checkpoint is the best, where a resumed run stops, and a second run in the same folder."""

import math
import os
import shutil

import pytest
import torch

from lsaccel.fairseq_ext.checkpoint.saving.folder_lock import FolderLock
from tests.fairseq_ext.optimizer_runs import LSACCEL, column, last
from tests.fairseq_ext.trainer_runs import script
from tests.support.fairseq_runs import load_checkpoint, train

# An epoch is one update, whose validation score is given.
SCORED = """
    from fairseq_cli import train as cli
    from math import nan
    cli.validate = lambda cfg, trainer, task, batches, subsets: [{scores}[batches.epoch - 1]]
"""
IN_FOREGROUND = "around(Trainer, 'save_checkpoint')(lambda save, *args: save(*args))"
ONE_BATCH = ("--max-tokens", 5000, "--max-update", 99, "--encoder-layers", 1, "--decoder-layers", 1)


def scored(corpus, folder, scores, *flags, also="", plug_in=LSACCEL):
    prelude = script(SCORED.format(scores=scores), also)
    return train(corpus, folder, *plug_in, *ONE_BATCH, "--max-epoch", len(scores), *flags, prelude=prelude)


def best_score(folder):
    return load_checkpoint(folder / "checkpoint_best.pt")["extra_state"]["val_loss"]


def files(folder):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("flags", "also", "best"),
    [((), "", 3), ((), IN_FOREGROUND, 3), (("--maximize-best-checkpoint-metric",), "", 5)],
    ids=["loss", "foreground", "maximized"],
)
def test_nan_is_the_worst_score(corpus, tmp_path, flags, also, best):
    run = scored(corpus, tmp_path, [math.nan, 5, 3, math.nan, 4], "--patience", 3, *flags, also=also)
    assert best_score(tmp_path) == best and len(run.updates) == 5


def test_the_best_is_kept_on_resuming_a_stock_run_that_recorded_nan(corpus, tmp_path):
    scores = [5, 3, math.nan, 9]
    scored(corpus, tmp_path, scores[:3], plug_in=())
    assert math.isnan(load_checkpoint(last(tmp_path))["extra_state"]["best"])
    scored(corpus, tmp_path, scores)
    assert best_score(tmp_path) == 3


def test_the_best_is_kept_on_going_back_to_an_earlier_checkpoint(corpus, tmp_path):
    scored(corpus, tmp_path, [5])
    earlier = shutil.copy(last(tmp_path), tmp_path / "earlier.pt")
    scored(corpus, tmp_path, [5, 3])
    scored(corpus, tmp_path, [5, 4], "--restore-file", earlier)
    assert best_score(tmp_path) == 3


def test_patience_and_the_plateau_schedule_go_on_counting_and_a_stopped_run_stays_stopped(corpus, tmp_path):
    scores = [5, 4, 6, 6, 6, 6, 1]
    flags = ("--patience", 4, "--lr-scheduler", "reduce_lr_on_plateau", "--lr-patience", 1, "--lr-shrink", 0.5)
    first, second = (scored(corpus, tmp_path, scores[:epochs], *flags) for epochs in (4, 7))
    assert column(first, "lr") + column(second, "lr") == [0.002] * 4 + [0.001] * 2
    before = files(tmp_path)
    assert "used up --patience 4" in scored(corpus, tmp_path, scores, *flags).output and files(tmp_path) == before


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(corpus, folder, *LSACCEL, "--max-update", 2)
    return folder


@pytest.mark.parametrize("limit", [("--max-update", 2), ("--stop-time-hours", 1e-9)], ids=["updates", "hours"])
def test_a_finished_run_changes_nothing(corpus, finished, limit):
    before = files(finished)
    assert f"{limit[0]} " in train(corpus, finished, *LSACCEL, *limit).output.partition("nothing to train")[2]
    assert files(finished) == before


@pytest.mark.parametrize(
    ("flags", "cause"), [((), "a new run would replace"), (("--restore-file", "typo.pt"), "typo.pt does not exist")]
)
def test_a_run_does_not_start_from_random_weights_by_mistake(corpus, finished, tmp_path, flags, cause):
    shutil.copy(finished / "checkpoint_best.pt", tmp_path)
    run = train(corpus, tmp_path, *LSACCEL, *flags, check=False)
    assert run.returncode == 1 and cause in run.stderr and not run.updates


def test_fine_tuning_does_not_inherit_the_hours_of_pretraining(corpus, finished, tmp_path):
    checkpoint = load_checkpoint(last(finished))
    checkpoint["extra_state"]["previous_training_time"] = 7200
    torch.save(checkpoint, tmp_path / "pretrained.pt")
    flags = ("--finetune-from-model", tmp_path / "pretrained.pt", "--stop-time-hours", 1, "--max-update", 2)
    assert len(train(corpus, tmp_path / "tuned", *LSACCEL, *flags).updates) == 2


def test_a_second_run_in_a_folder_is_refused_unless_it_saves_nothing(corpus, finished):
    before = files(finished)
    lock = FolderLock(os.path.join(finished, ".checkpoint.lock"))
    refused = train(corpus, finished, *LSACCEL, check=False)
    assert refused.returncode == 1 and f"Another run is saving its checkpoints in {finished}" in refused.stderr
    assert len(train(corpus, finished, *LSACCEL, "--no-save", "--max-update", 3).updates) == 1
    assert lock and files(finished) == before


def test_a_run_holds_its_folder_until_its_last_checkpoint_is_written(corpus, tmp_path):
    probe = script("""
        import subprocess
        from lsaccel.fairseq_ext.checkpoint.saving import writer
        TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        @around(writer, "_write")
        def _(write, path, content):
            subprocess.run([sys.executable, "-S", "-c", TRY_LOCK, os.path.dirname(path) + "/.checkpoint.lock"])
            write(path, content)
    """)
    run = train(corpus, tmp_path, *LSACCEL, "--max-update", 1, prelude=probe)
    assert "BlockingIOError" in run.stderr
