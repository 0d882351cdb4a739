"""A bad checkpoint is refused by name, a good one loads, and a killed save loses nothing."""

import io
import os
import pickle
import signal
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from lsaccel.errors import UserError
from tests.support.fairseq_runs import generate, load_checkpoint, train


@pytest.fixture(scope="module")
def good(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    train(corpus, folder, "--max-update", 1)
    return folder / "checkpoint_last.pt"


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def with_extra(good, path, extra, **options):
    torch.save({**load_checkpoint(good), "extra": extra}, path, **options)
    return path


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kept", [0, 0.001, 0.02, 0.5, 0.999])
def test_a_truncated_file_is_refused(good, tmp_path, kept, zipped, monkeypatch):
    if not zipped and torch.__version__ >= "2.16":  # which reads the old format only on trust
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = with_extra(good, tmp_path / "cut.pt", None, _use_new_zipfile_serialization=zipped)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(UserError, match=r"cut\.pt.*truncated or damaged"):
        load_checkpoint_to_cpu(str(path))


@pytest.mark.parametrize(
    "content",
    [b"<html>404</html>", b"version https://git-lfs\n", b"config: 1\nmodel: 2\n", bytes(2048)],
    ids=["html", "pointer", "yaml", "zeros"],
)
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "page.pt").write_bytes(content)
    with pytest.raises(UserError, match=r"page\.pt.*not a checkpoint"):
        load_checkpoint_to_cpu(str(tmp_path / "page.pt"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_archive_is_refused(good, tmp_path, mode):
    with tarfile.open(tmp_path / "model.tar", mode) as archive:
        archive.add(good, "model.pt")
    with pytest.raises(UserError, match=r"model\.tar.*Unpack it"):
        load_checkpoint_to_cpu(str(tmp_path / "model.tar"))


@pytest.mark.parametrize("form", ["zip", "legacy", "bare pickle", "object array"])
def test_a_pickle_that_would_run_code_is_refused(good, tmp_path, form):
    path, payload = tmp_path / "bad.pt", MakesFolder(tmp_path / "ran")
    if form == "bare pickle":
        path.write_bytes(pickle.dumps(payload, protocol=2))
    else:
        extra = np.array([payload], dtype=object) if form == "object array" else payload
        with_extra(good, path, extra, _use_new_zipfile_serialization=form != "legacy")
    with pytest.raises(UserError, match=r"bad\.pt.*could run code"):
        load_checkpoint_to_cpu(str(path))
    assert not payload.path.exists()


def test_the_commands_name_the_file_and_the_cause(corpus, good, tmp_path):
    path = with_extra(good, tmp_path / "checkpoint_last.pt", MakesFolder(tmp_path / "ran"))
    before = path.read_bytes()
    for result in (train(corpus, tmp_path, check=False), generate(corpus, path, check=False)):
        assert result.returncode == 1
        assert f"Cannot load {path}: its pickle uses posix.mkdir" in result.stderr.splitlines()[-1]
    assert path.read_bytes() == before


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_trusted_file_loads_on_request(good, tmp_path, monkeypatch, zipped):
    path = with_extra(good, tmp_path / "mine.pt", MakesFolder(tmp_path / "ran"), _use_new_zipfile_serialization=zipped)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    load_checkpoint_to_cpu(str(path))
    assert (tmp_path / "ran").is_dir()


def rewrite_pickle(path, replacements):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            for old, new in replacements if name.endswith("data.pkl") else ():
                content = content.replace(old, new)
            target.writestr(name, content)


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_values_saved_by_either_numpy_load(good, tmp_path, module):
    path = with_extra(good, tmp_path / "bleu.pt", [np.arange(3), np.float32(0.5)])
    rewrite_pickle(path, [(b"numpy.core.", module), (b"numpy._core.", module)])
    with torch.serialization.safe_globals([np.ndarray]):  # as in transformers; leaving it forbids the type
        pass
    counts, score = load_checkpoint_to_cpu(str(path))["extra"]
    assert (counts.tolist(), score) == ([0, 1, 2], 0.5)


def test_objects_that_other_fairseq_releases_and_tasks_store_load(good, tmp_path):
    from fairseq.data import Dictionary
    from fairseq.logging.meters import AverageMeter

    meter = AverageMeter()
    meter.update(3.0)
    path = with_extra(good, tmp_path / "old.pt", [meter, Dictionary()])
    rewrite_pickle(path, [(b"fairseq.logging.meters", b"fairseq.meters")])
    meter, dictionary = load_checkpoint_to_cpu(str(path))["extra"]
    assert (meter.avg, dictionary.pad()) == (3.0, 1)


DIE_WHILE_WRITING = """
import os, shutil, signal, torch

def die(file):
    file.write(b"half a checkpoint")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

def copy(source, target, copyfile=shutil.copyfile):
    return die(open(target, "wb")) if "checkpoint_last" in target else copyfile(source, target)
"""


@pytest.mark.parametrize("step", ["shutil.copyfile = copy", "torch.save = lambda state, file: die(file)"])
def test_a_kill_during_a_save_leaves_the_last_checkpoint(corpus, good, tmp_path, step):
    last = tmp_path / "checkpoint_last.pt"
    last.write_bytes(good.read_bytes())
    killed = train(corpus, tmp_path, "--save-interval-updates", 2, prelude=DIE_WHILE_WRITING + step, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert last.read_bytes() == good.read_bytes()

    resumed = train(corpus, tmp_path, "--save-interval-updates", 2, "--max-update", 2)
    assert resumed.losses == killed.losses
    assert not list(tmp_path.glob("*.tmp"))


# fairseq insists on iopath for this flag, although local files do not pass through it.
WITH_IOPATH = "import types; sys.modules['iopath'] = types.ModuleType('iopath')\n"
DIE_BEFORE_RENAMING = "import os, signal; os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)"


def test_a_background_save_replaces_the_last_checkpoint_only_when_whole(corpus, good, tmp_path):
    last = tmp_path / "checkpoint_last.pt"
    last.write_bytes(good.read_bytes())
    flags = ("--write-checkpoints-asynchronously", "--disable-validation", "--max-update", 2)
    killed = train(corpus, tmp_path, *flags, prelude=WITH_IOPATH + DIE_BEFORE_RENAMING, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert last.read_bytes() == good.read_bytes()

    train(corpus, tmp_path, *flags, prelude=WITH_IOPATH)
    assert load_checkpoint(last)["optimizer_history"][-1]["num_updates"] == 2
    assert list(tmp_path.iterdir()) == [last]


def test_a_multilingual_run_resumes_from_its_own_checkpoint(corpus, tmp_path):
    """Its configuration holds more kinds of value than any other task's."""
    task = ("--task", "translation_multi_simple_epoch", "--lang-pairs", "src-tgt", "--encoder-langtok", "src")
    train(corpus, tmp_path, *task, "--max-update", 1)
    assert [update["num_updates"] for update in train(corpus, tmp_path, *task, "--max-update", 2).updates] == [2]
