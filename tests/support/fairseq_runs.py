"""Run fairseq's real commands on a tiny corpus, and read their logs.

    run = train(corpus, tmp_path, "--user-dir", "lsaccel", "--max-update", 6)
    run.losses, run.updates[-1]["gnorm"], run.records("valid"), load_checkpoint(tmp_path / "checkpoint_last.pt")
    generate(corpus, tmp_path / "checkpoint_last.pt", "--beam", 2).hypotheses

Later flags override earlier ones, as they do on any command line. Commands see no GPU unless ``gpu=True``.
"""

import atexit
import functools
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

TINY_MODEL = (
    *("--encoder-layers", 2, "--decoder-layers", 2, "--encoder-embed-dim", 24, "--decoder-embed-dim", 24),
    *("--encoder-ffn-embed-dim", 40, "--decoder-ffn-embed-dim", 40),
    *("--encoder-attention-heads", 2, "--decoder-attention-heads", 2),
)
TINY_RECIPE = ("--optimizer", "adam", "--lr", 0.002, "--max-tokens", 200, "--max-update", 4, "--seed", 1)
JSON_LOG = ("--log-format", "json", "--log-interval", 1, "--num-workers", 0)


@dataclass
class Run:
    """A finished command. With several ranks: rank 0's output, any failing exit code, and each rank in ``ranks``."""

    returncode: int
    stdout: str
    stderr: str
    ranks: list = field(default_factory=list)

    @property
    def output(self):
        return self.stdout + self.stderr

    def records(self, tag):
        """The JSON log lines of ``train_inner``, ``train``, ``valid`` and so on, with numbers as floats."""
        lines = re.findall(rf"(?:\| {tag} \| |\[{tag}\]\[INFO\] - )(\{{.*\}})$", self.output, re.MULTILINE)
        return [{key: _number(value) for key, value in json.loads(line).items()} for line in lines]

    @property
    def updates(self):
        return self.records("train_inner")

    @property
    def losses(self):
        return [update["loss"] for update in self.updates]

    @property
    def hypotheses(self):
        """Sentence id -> (score, text) of its best hypothesis."""
        lines = re.findall(r"^H-(\d+)\t(\S+)\t(.*)$", self.stdout, re.MULTILINE)
        return {int(index): (float(score), text) for index, score, text in reversed(lines)}


def _number(value):
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def make_corpus(folder, *, pairs=96, words=45, longest=12, seed=0, joined=True):
    """Write ``{train,valid,test}.{src,tgt}`` in ``folder``, binarise them, and return ``folder / "bin"``.

    A target is its source reversed and renamed, with some words doubled, so that the two lengths differ.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    for split, count in (("train", pairs), ("valid", 12), ("test", 8)):
        sources = [[rng.randrange(words) for _ in range(rng.randint(1, longest))] for _ in range(count)]
        targets = [[word for word in reversed(source) for _ in range(1 + (word % 7 == 0))] for source in sources]
        for language, sentences in (("src", sources), ("tgt", targets)):
            lines = (" ".join(f"{language[0]}{word}" for word in sentence) + "\n" for sentence in sentences)
            (folder / f"{split}.{language}").write_text("".join(lines))
    prefixes = [part for split in ("train", "valid", "test") for part in (f"--{split}pref", folder / split)]
    joining = ["--joined-dictionary"] if joined else []
    run("preprocess", "-s", "src", "-t", "tgt", *prefixes, *joining, "--padding-factor", 1, "--destdir", folder / "bin")
    return folder / "bin"


def train(data, save_dir, *flags, arch="transformer", model=TINY_MODEL, **options):
    """``fairseq-train``: four updates of a tiny model without dropout, saving only the last and best checkpoints."""
    recipe = (*TINY_RECIPE, "--criterion", "label_smoothed_cross_entropy", "--dropout", 0, "--no-epoch-checkpoints")
    if options.get("ranks", 1) > 1:
        recipe += ("--distributed-backend", "gloo", "--ddp-backend", "legacy_ddp")
    else:
        recipe += ("--distributed-world-size", 1)
    return run("train", data, "--save-dir", save_dir, "--arch", arch, *model, *recipe, *JSON_LOG, *flags, **options)


def generate(data, checkpoint, *flags, **options):
    return run("generate", data, "--path", checkpoint, "--max-len-b", 12, "--num-workers", 0, *flags, **options)


def validate(data, checkpoint, *flags, **options):
    recipe = ("--task", "translation", "--max-tokens", 200, *JSON_LOG)
    return run("validate", data, "--path", checkpoint, *recipe, *flags, **options)


def load_checkpoint(path):
    """The raw contents of a checkpoint that a test wrote."""
    import torch

    return torch.load(path, map_location="cpu", weights_only=False)


def run(command, *args, prelude="", **options):
    """Run ``fairseq-COMMAND ARGS``, or ``lsaccel ARGS``, after the source ``prelude``. Options: ``run_python``."""
    if command == "lsaccel":
        script, entry = command, "from lsaccel.cli.main import main"
    else:
        script, entry = f"fairseq-{command}", f"from fairseq_cli.{command.replace('-', '_')} import cli_main as main"
    return run_python(f"import sys\nsys.argv[0] = {script!r}\n{entry}\n{prelude}\nsys.exit(main())", *args, **options)


def run_python(code, *args, ranks=1, env=None, cwd=None, stdin="", check=True, fresh=False, gpu=False, timeout=300):
    """Run Python source in a process of its own, by default a fork of one that has imported fairseq.

    ``ranks`` starts that many, with torchrun's variables. ``env`` adds variables. ``cwd`` defaults to an empty folder.
    ``check`` fails the test, showing the output, on a non-zero exit. ``fresh`` or ``gpu`` starts a new interpreter.
    """
    with tempfile.TemporaryDirectory(prefix="fairseq-run-") as scratch:
        folder = Path(scratch)
        (folder / "stdin").write_text(stdin, encoding="utf-8")
        (folder / "cwd").mkdir()
        variables = {**_environment(gpu), **{name: str(value) for name, value in (env or {}).items()}}
        jobs = [
            {
                "code": code,
                "args": [str(arg) for arg in args],
                "cwd": str(cwd or folder / "cwd"),
                "env": variables | rank_variables,
                "stdin": str(folder / "stdin"),
                "stdout": str(folder / f"stdout{rank}"),
                "stderr": str(folder / f"stderr{rank}"),
            }
            for rank, rank_variables in enumerate(_rank_variables(ranks))
        ]
        codes = (_run_fresh if fresh or gpu else _run_forked)(jobs, timeout)
        runs = [Run(code, _text(job["stdout"]), _text(job["stderr"])) for code, job in zip(codes, jobs, strict=True)]
    result = Run(next((code for code in codes if code), 0), runs[0].stdout, runs[0].stderr, runs)
    if check and result.returncode:
        tails = (f"exit code {each.returncode}\n{each.stdout[-1500:]}\n{each.stderr[-5000:]}" for each in runs)
        raise AssertionError("\n".join(tails))
    return result


def _text(path):
    return Path(path).read_bytes().decode(errors="replace")


def _environment(gpu):
    return {**os.environ, "OMP_NUM_THREADS": "1", **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})}


def _rank_variables(ranks):
    if ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": "0"} for rank in range(ranks)]  # ranks share one card


def _run_fresh(jobs, timeout):
    processes = []
    try:
        for job in jobs:
            with open(job["stdin"]) as stdin, open(job["stdout"], "w") as stdout, open(job["stderr"], "w") as stderr:
                command = [sys.executable, "-c", job["code"], *job["args"]]
                streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
                processes.append(subprocess.Popen(command, cwd=job["cwd"], env=job["env"], **streams))
        return [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@functools.cache
def _server():
    command = [sys.executable, Path(__file__).with_name("fork_server.py")]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=_environment(False)
    )
    atexit.register(server.communicate)
    return server


def _run_forked(jobs, timeout):
    server = _server()
    print(json.dumps({"jobs": jobs, "timeout": timeout}), file=server.stdin, flush=True)
    reply = server.stdout.readline()
    assert reply, "the fork server died: see its standard error"
    return json.loads(reply)
