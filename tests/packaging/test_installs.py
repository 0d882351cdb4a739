"""lsaccel installed as users install it, outside the checkout. Nothing is downloaded."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import lsaccel
from tests.support.fairseq_runs import JSON_LOG, TINY_MODEL, TINY_RECIPE, Run

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("lsaccel", "lsaccel_startup")
BUILD_FILES = ("pyproject.toml", "setup.py", "MANIFEST.in", "lsaccel_startup.pth", "LICENSE", "README.md")
PIP_OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def call(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return Run(0, result.stdout, result.stderr)


class Environment:
    """A new virtual environment that borrows this one's libraries, but not its lsaccel nor its start-up hook."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        (self.site_packages,) = folder.glob("lib/python3.*/site-packages")
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in (entry for path in site.getsitepackages() for entry in Path(path).glob("*")):
            if "lsaccel" not in entry.name and not (borrowed / entry.name).exists():
                (borrowed / entry.name).symlink_to(entry)
        (self.site_packages / "borrowed.pth").write_text(f"{borrowed}\n")

    def run(self, *args):
        return call(self.python, *args, cwd=self.folder)

    def files(self):
        return sorted(path for part in ("bin", "lib") for path in (self.folder / part).rglob("*"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in BUILD_FILES:
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the source archive, so that a file missing from either is noticed."""
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def source_files(source):
    files = (path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file())
    return {"lsaccel_startup.pth", *(str(path.relative_to(source)) for path in files)}


def test_the_wheel_holds_every_source_file_and_nothing_compiled(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert wheel.name == f"lsaccel-{lsaccel.__version__}-py3-none-any.whl"
    assert {name for name in names if ".dist-info/" not in name} == source_files(source)
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_installed_wheel_trains_through_fairseq(wheel, corpus, tmp_path):
    environment = Environment(tmp_path)
    environment.run("-m", "pip", "install", *PIP_OFFLINE, wheel)
    location = environment.run("-c", "import lsaccel; print(lsaccel.__file__)").stdout
    assert location.startswith(str(environment.site_packages))
    assert lsaccel.__version__ in environment.run(tmp_path / "bin" / "lsaccel", "--version").stdout

    script = Path(sys.executable).with_name("fairseq-train")
    plug_in = ("--user-dir", "lsaccel", "--arch", "ls_transformer")
    result = environment.run(script, corpus, *plug_in, *TINY_MODEL, *TINY_RECIPE, *JSON_LOG, "--no-save")
    assert len(result.losses) == 4
    assert "| train_inner |" in result.stdout


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url_installs_and_uninstalling_leaves_nothing(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    shutil.copy(ROOT / ".gitignore", repository)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *step, cwd=repository)
    environment = Environment(tmp_path / "environment")
    before = environment.files()

    environment.run("-m", "pip", "install", *PIP_OFFLINE, f"git+{repository.as_uri()}")
    assert [name for name in source_files(source) if not (environment.site_packages / name).is_file()] == []
    environment.run("-c", "import sys, lsaccel.ops; assert 'lsaccel_startup' in sys.modules")

    environment.run("-m", "pip", "uninstall", "--yes", "lsaccel")
    assert environment.files() == before
