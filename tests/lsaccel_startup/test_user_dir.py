"""When ``--user-dir lsaccel`` turns the plug-in on, and when nothing may."""

from pathlib import Path

import pytest

import lsaccel
from tests.support.fairseq_runs import run_python

LOAD = """
import argparse, sys
from fairseq import models, utils

def load(user_dir):
    utils.import_user_module(argparse.Namespace(user_dir=user_dir))

def report():
    print("active" if "ls_transformer" in models.ARCH_MODEL_REGISTRY else "inactive")
"""
PACKAGE = str(Path(lsaccel.__file__).parent)


def state_after(code, **options):
    return run_python(f"{LOAD}\n{code}\nreport()", **options).stdout.split()[-1]


@pytest.mark.parametrize(
    "code", ["load('lsaccel')", "import lsaccel; load('lsaccel'); load('lsaccel/')", f"load({PACKAGE!r})"]
)
def test_the_package_is_found_from_any_folder(code, tmp_path):
    (tmp_path / "lsaccel").mkdir()  # as in the folder that holds a clone
    assert state_after(code, cwd=tmp_path) == "active"


def test_importing_the_library_leaves_fairseq_alone():
    assert state_after("import lsaccel, lsaccel.nn, lsaccel.optim") == "inactive"


def test_another_user_dir_may_import_the_library(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text("import lsaccel.nn")
    assert state_after("load('mine'); assert 'mine' in sys.modules", cwd=tmp_path) == "inactive"


def test_fairseqs_own_loader_activates_it_too():
    """The loader that runs when the start-up hook is off."""
    code = f"utils.import_user_module = utils.import_user_module.__wrapped__; load({PACKAGE!r})"
    assert state_after(code) == "active"


def test_a_spawned_worker_is_repaired_and_finds_the_package():
    code = f"""
import multiprocessing
worker = multiprocessing.get_context("spawn").Process(target=exec, args=({LOAD + "load('lsaccel'); report()"!r}, {{}}))
worker.start()
worker.join()
"""
    assert run_python(code).stdout.split()[-1:] == ["active"]
