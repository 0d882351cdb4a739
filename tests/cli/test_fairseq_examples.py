"""Each script in examples/fairseq runs, at a tiny size."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.fairseq_runs import JSON_LOG, TINY_MODEL, Run, load_checkpoint, train

EXAMPLES = Path(__file__).parents[2] / "examples" / "fairseq"
TINY = (*TINY_MODEL, *JSON_LOG, "--max-tokens", 200, "--max-update", 2)


def example(name, *arguments, **variables):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "PRECISION": "fp32",
        **variables,
    }
    line = [EXAMPLES / name, *map(str, arguments)]
    result = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=600)
    return Run(result.returncode, result.stdout, result.stderr)


def assert_trained(result):
    assert result.returncode == 0, result.output[-5000:]
    assert len(result.losses) == 2
    assert "model: fused" in result.stdout and "path: model and loss run as one step" in result.stdout
    assert "left as stock" not in result.stdout


@pytest.mark.parametrize(("name", "precision"), [("multi30k_adam.sh", "bf16"), ("wmt14_en_de_big.sh", "fp32")])
def test_recipes_go_from_raw_text_to_bleu(name, precision, raw_corpus, tmp_path):
    result = example(name, raw_corpus, tmp_path / "my run", *TINY, VOCAB_SIZE="200", PRECISION=precision)
    assert_trained(result)
    assert result.stdout.splitlines()[-1].startswith("BLEU = ")
    assert (tmp_path / "my run/translations.de").read_bytes().count(b"\n") == 5
    settings = load_checkpoint(tmp_path / "my run/checkpoints/checkpoint_last.pt")["cfg"]
    assert settings["common"]["bf16"] == (precision == "bf16")


def test_several_ranks(corpus, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    variables = {"GPUS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    result = example("multi_gpu.sh", corpus, tmp_path, *TINY, "--cpu", "--distributed-backend", "gloo", **variables)
    assert_trained(result)
    assert "training on 2 devices" in result.stdout


def test_bart_fine_tuning_starts_from_the_stock_weights(corpus, tmp_path):
    train(corpus, tmp_path / "bart", "--seed", 7, arch="bart_large")
    pretrained = tmp_path / "bart/checkpoint_last.pt"
    assert_trained(example("bart_finetune.sh", corpus, pretrained, tmp_path / "tuned", *TINY, "--warmup-updates", 1))
    before, after = (
        load_checkpoint(path)["model"]["decoder.layers.0.fc1.weight"]
        for path in (pretrained, tmp_path / "tuned/checkpoint_last.pt")
    )
    assert 0 < torch.dist(before, after) < 0.01 * before.norm()


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("*.sh")))
def test_without_arguments_a_script_prints_its_usage(script):
    result = example(script)
    assert result.returncode != 0
    assert "usage:" in result.stderr
