import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stand_in_driver(tmp_path_factory):
    """Environment variables under which a new process finds the stand-in for libcuda."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("stand_in_driver.cpp")
    library = folder / "libcuda.so.1"
    subprocess.run(["g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}
