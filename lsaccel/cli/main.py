"""Choose a subcommand, run it, and turn a user's mistake into one line.

A subcommand is a module `lsaccel.cli.<name>` with `add_arguments(parser)` and `run(args) -> int`; its docstring
opens its help. Only the chosen one is imported, and it imports frameworks inside `run`, so help is instant.
"""

import argparse
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import lsaccel_startup
from lsaccel import __version__
from lsaccel.errors import UserError, how_to_install

_COMMANDS = {
    "demo": "train a small translation model from raw text and score it",
    "prepare": "turn raw parallel text into a SentencePiece model and a fairseq data folder",
    "train": "train a translation model on a data folder, with a recipe of its own or with fairseq-train's flags",
    "translate": "translate raw sentences with a checkpoint, and score them",
    "export": "write a model for transformers, CTranslate2 or fairseq, or the average of several",
    "neurst": "run NeurST (TensorFlow) on the fused kernels",
    "bench": "measure training, generation and kernel times",
    "doctor": "check the GPU, the installation and every kernel",
}

# These hand their arguments to another toolkit, as `args.arguments`.
_PASS_THROUGH = ("train", "neurst")
# These write under temporary names, which they remove when they are told to stop.
_CLEAN_UP = ("demo", "prepare", "translate", "export")

_EXTRA_OF_MODULE = {
    **dict.fromkeys(("fairseq", "fairseq_cli", "omegaconf", "torch", "sentencepiece", "sacrebleu", "tqdm"), "fairseq"),
    **dict.fromkeys(("chardet", "pyarrow", "xz", "langcodes", "language_data", "matplotlib"), "fairseq"),
    **dict.fromkeys(("transformers", "accelerate"), "hf"),
    "ctranslate2": "ctranslate2",
    **dict.fromkeys(("neurst", "tensorflow", "tf_keras"), "neurst"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `lsaccel` command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # Options of the command itself end the run, so the subcommand can only be the first word.
    name = _command_parser().parse_args(words[:1]).command
    try:
        with _unwinding_on_signals() if name in _CLEAN_UP else contextlib.nullcontext():
            status = _run(name, words[1:])
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(f"\nlsaccel {name}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output again on exit, and would report the same closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError, ModuleNotFoundError) as error:
        message = _explain(error)
        if message is None:
            raise
        print(f"lsaccel {name}: error: {message}", file=sys.stderr)
        return 1


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make `kill` and a closed terminal raise an exception, as Ctrl-C does. A signal that nohup ignores stays so."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lsaccel",
        description="Fused CUDA training for sequence-to-sequence Transformers.",
        epilog="Start with `lsaccel demo`. `lsaccel COMMAND --help` describes each command.",
    )
    parser.add_argument("--version", action="version", version=f"lsaccel {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _run(name: str, words: list[str]) -> int:
    lsaccel_startup.install()  # the repairs to fairseq and NeurST, in case Python did not run the start-up hook
    module = importlib.import_module(f"lsaccel.cli.{name}")
    parser = argparse.ArgumentParser(
        prog=f"lsaccel {name}",
        description=module.__doc__ or _COMMANDS[name],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would stop working when a flag is added
    )
    module.add_arguments(parser)
    if name in _PASS_THROUGH and words not in (["-h"], ["--help"]):
        return module.run(argparse.Namespace(arguments=words))
    return module.run(parser.parse_args(words))


def _explain(error: Exception) -> str | None:
    """One line for an error that the user can mend; None for a bug, which keeps its traceback."""
    if isinstance(error, ModuleNotFoundError):
        extra = _EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
        if extra is None:
            return None
        return f"{error.name} is not installed. To get it, {how_to_install(extra)}"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)
