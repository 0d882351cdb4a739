"""What starting Python and importing lsaccel load, and when the hook acts."""

import json
import zipfile

import pytest

from lsaccel_startup.fairseq_repairs.interpreter import naming_supported_versions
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


@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
@pytest.mark.parametrize("name", ["fairseq", "fairseq_cli", "neurst"])
@pytest.mark.parametrize("installed", ["at start-up", "after the import"])
def test_a_users_own_module_with_a_toolkits_name_is_left_alone(tmp_path, name, file, installed):
    path = tmp_path / file.format(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("MINE = True")
    code = f"import {name}, lsaccel_startup; lsaccel_startup.install(); assert {name}.MINE"
    modules = modules_after(code, cwd=tmp_path, env=OFF if installed == "after the import" else {})
    assert [module for module in modules if module.startswith("lsaccel_startup.")] == []


def test_a_fork_that_lacks_what_a_repair_changes_still_imports_from_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "fork.zip", "w") as fork:
        fork.writestr("fairseq/__init__.py", "")
        fork.writestr("fairseq/models/transformer/transformer_config.py", "")
    result = run_python("import sys; sys.path.insert(0, 'fork.zip'); import fairseq", cwd=tmp_path, fresh=True)
    assert "lsaccel left out its 'trainer' repair" in result.stderr


def test_fairseq_imports_without_torchscript_or_typing_io_and_torch_stays_as_it_was():
    code = """
import sys, torch, typing, warnings
vars(torch.jit).pop("script", None)
sys.modules.pop("typing.io", None)
warnings.filterwarnings("error", "lsaccel left out")
import fairseq
from fairseq.models.model_utils import coalesce
assert coalesce(None, torch.ones(1)) == 1 and not hasattr(torch.jit, "script")
"""
    run_python(code, fresh=True)


def test_a_failure_on_a_newer_python_says_which_to_use(monkeypatch):
    monkeypatch.setattr("sys.version_info", (3, 15, 0))
    with pytest.raises(ImportError, match=r"load_module.*Use Python 3.10 to 3.14"), naming_supported_versions():
        raise AttributeError("load_module")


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
