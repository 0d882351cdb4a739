"""Set-up for the whole suite. It imports no framework: the TensorFlow environment has no torch, and the reverse."""

import functools
import gc
import importlib.util
import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of several hundred subprocesses compiles lsaccel anew
# Hundreds of tiny runs would each rehearse. Set this to nothing to look for false alarms in all of them.
os.environ.setdefault("LSACCEL_NO_REHEARSAL", "1")
pytest.register_assert_rewrite("tests.support")

ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def has_gpu():
    if importlib.util.find_spec("torch"):
        import torch

        return torch.cuda.is_available()
    from lsaccel.diagnosis.machine import find_cards

    return bool(find_cards().devices)


def pytest_collection_finish():
    gc.freeze()  # the frameworks' millions of objects stay, and every full collection would visit them


@pytest.fixture(scope="module", autouse=True)
def frozen_survivors():
    """Caches and late imports stay too, and Accelerate collects at every run."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A tiny binarised translation corpus, shared by all tests: do not write to it."""
    from tests.support.fairseq_runs import make_corpus

    return make_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real corpora, which are not part of the repository."""
    folder = Path(os.environ.get("LSACCEL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real corpora: set LSACCEL_TEST_DATA to their folder")
    return folder.resolve()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty kernel cache."""
    monkeypatch.setenv("LSACCEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
