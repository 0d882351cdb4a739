import pytest

from lsaccel.bench.harness.running import describe_machine
from lsaccel.bench.harness.workers import WorkerPool
from lsaccel.cli.bench.common import FAIRSEQ, TRANSFORMERS


@pytest.fixture(scope="session", autouse=True)
def both_toolkits_are_imported_once(tmp_path_factory):
    """The first pool of a process decides what the parent of all its workers has imported."""
    describe_machine(WorkerPool(tmp_path_factory.mktemp("workers"), FAIRSEQ + TRANSFORMERS))
