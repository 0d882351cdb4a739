"""Help, versions, exit codes, and what a user sees when something goes wrong."""

import errno
import os
import subprocess
import sys
import types

import pytest

import lsaccel
from lsaccel.cli import main as command
from lsaccel.errors import UserError


def install(monkeypatch, name, run):
    module = types.ModuleType(f"lsaccel.cli.{name}")
    module.add_arguments, module.run = lambda parser: None, run
    monkeypatch.setitem(sys.modules, module.__name__, module)


def failing(error):
    def run(args):
        raise error

    return run


@pytest.mark.parametrize("words", [[], *([name] for name in command._COMMANDS)], ids=" ".join)
def test_help_imports_no_framework(words):
    line = [sys.executable, "-X", "importtime", "-m", "lsaccel", *words, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(" ".join(["usage: lsaccel", *words]))
    imported = {entry.split("|")[-1].strip() for entry in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "fairseq", "tensorflow", "cupy", "numpy", "matplotlib", "sentencepiece"}


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        command.main(["--version"])
    assert capsys.readouterr().out == f"lsaccel {lsaccel.__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("tarin", "invalid choice"),
        ("prepare --trainpref train:0", "a weight is above 0"),
        ("prepare -s en -t de --trainpref x --vocab-size 8k", "expected a whole number"),
        ("translate x --beam 0", "expected a whole number"),
        ("translate x --fp16 --bf16", "not allowed with"),
        ("demo --frobnicate", "unrecognized arguments"),
    ],
)
def test_a_wrong_command_line_exits_with_2(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "neurst"])
@pytest.mark.parametrize("words", [[], ["--version"], ["--x", "--", "a b", "$HOME", "-h"]])
def test_arguments_pass_through_untouched(monkeypatch, name, words):
    seen = []
    install(monkeypatch, name, lambda args: seen.append(args.arguments) or 7)
    assert command.main([name, *words]) == 7
    assert seen == [words]


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("no such luck"), 1, "error: no such luck"),
        (PermissionError(errno.EACCES, "Permission denied", "a.txt"), 1, "error: a.txt: Permission denied"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left on device"),
        (ModuleNotFoundError(name="fairseq"), 1, "uv pip install '.[fairseq]'"),
        (ModuleNotFoundError(name="tensorflow"), 1, "uv pip install '.[neurst]'"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_users_mistake_is_one_line(monkeypatch, capsys, error, status, message):
    install(monkeypatch, "demo", failing(error))
    assert command.main(["demo"]) == status
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert line.startswith("lsaccel demo: ")
    assert message in line


@pytest.mark.parametrize("error", [ZeroDivisionError(), ModuleNotFoundError(name="lsaccel.typo")])
def test_a_bug_keeps_its_traceback(monkeypatch, error):
    install(monkeypatch, "demo", failing(error))
    with pytest.raises(type(error)):
        command.main(["demo"])


@pytest.mark.parametrize("name", ["demo", "train", "translate x"])
def test_a_missing_extra_names_the_install_command(name):
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'fairseq', 'sentencepiece', 'sacrebleu']))"
    code = f"{hide}; from lsaccel.cli.main import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", code, *name.split()], capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.endswith("uv pip install '.[fairseq]'")


def test_a_closed_pipe_is_quiet(tmp_path):
    (tmp_path / "text.tsv").write_text("a b\tc d\n")
    reading, writing = os.pipe()
    os.close(reading)
    line = [
        sys.executable,
        "-m",
        "lsaccel",
        *["prepare", "-s", "en", "-t", "de", "--trainpref", "text", "--vocab-size", "10"],
    ]
    result = subprocess.run(line, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert result.returncode == 141
    assert result.stderr.endswith("train: 1 pairs; unknown pieces: en 0%, de 0%\n")
