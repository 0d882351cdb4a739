"""What starting Python and importing lsaccel load, and when the hook acts."""

import json

import pytest

from tests.support.fairseq_runs import run_python

LIST_MODULES = "import sys; names = sorted(sys.modules); import json; print(json.dumps(names))"
OFF = {"LSACCEL_NO_STARTUP_HOOK": "1"}


def modules_after(code, **options):
    return set(json.loads(run_python(f"{code}\n{LIST_MODULES}", fresh=True, **options).stdout))


def test_the_hook_adds_only_itself_to_start_up():
    assert modules_after("") - modules_after("", env=OFF) - {"__future__"} == {"lsaccel_startup"}


@pytest.mark.parametrize(("value", "hooked"), [("1", False), ("yes", False), ("0", True), ("", True)])
def test_the_environment_variable_turns_the_hook_off(value, hooked):
    assert ("lsaccel_startup" in modules_after("", env={"LSACCEL_NO_STARTUP_HOOK": value})) == hooked


def test_importing_lsaccel_loads_nothing_else():
    assert modules_after("import lsaccel") - modules_after("") == {"lsaccel", "lsaccel.moved"}


def test_looking_for_fairseq_repairs_nothing():
    modules = modules_after("import importlib.util; assert importlib.util.find_spec('fairseq')")
    assert "lsaccel_startup.fairseq_repairs" not in modules


def test_a_folder_named_fairseq_is_left_alone(tmp_path):
    (tmp_path / "fairseq").mkdir()
    code = "import sys; sys.path[:] = [path for path in sys.path if 'site-packages' not in path]; import fairseq"
    assert "lsaccel_startup.fairseq_repairs" not in modules_after(code, cwd=tmp_path)


def test_an_explicit_install_repairs_fairseq_once_without_importing_lsaccel():
    code = """
import sys, lsaccel_startup
finders = len(sys.meta_path)
lsaccel_startup.install()
lsaccel_startup.install()
assert len(sys.meta_path) == finders + 1
import fairseq.utils
assert not hasattr(fairseq.utils.import_user_module.__wrapped__, "__wrapped__")
"""
    assert "lsaccel" not in modules_after(code, env=OFF)
