import pytest
import torch

from lsaccel.bench.harness.running import describe_machine
from lsaccel.bench.harness.workers import WorkerPool
from lsaccel.cli.bench.common import FAIRSEQ


@pytest.fixture(scope="session", autouse=True)
def both_toolkits_are_imported_once(tmp_path_factory):
    """The first pool of a process decides what the parent of all its workers has imported."""
    modules = FAIRSEQ if torch.cuda.is_available() else (*FAIRSEQ, "lsaccel.bench.hf.worker")
    describe_machine(WorkerPool(tmp_path_factory.mktemp("workers"), modules))
