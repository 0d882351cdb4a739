import pytest

from lsaccel.text.grammar import write_synthetic_corpus


@pytest.fixture(scope="session")
def raw_corpus(tmp_path_factory):
    """A little raw text, under a path that a careless script would split or expand."""
    folder = tmp_path_factory.mktemp("raw") / "my corpus $HOME"
    write_synthetic_corpus(folder, {"train": 120, "valid": 6, "test": 5}, seed=0)
    return folder


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The default demo, run once: its output, and a folder with a model that translates well."""
    from tests.support.fairseq_runs import run

    folder = tmp_path_factory.mktemp("demo") / "run"
    return run("lsaccel", "demo", "--workdir", folder, timeout=1200), folder
