"""fairseq's own commands, without the plug-in, in the set-ups that crash as published."""

import math
import shutil
import sys

import pytest
import torch
from fairseq.checkpoint_utils import load_model_ensemble
from fairseq.dataclass import initialize
from fairseq.dataclass.configs import FairseqConfig
from omegaconf import OmegaConf

from tests.support.fairseq_runs import generate, load_checkpoint, run, run_python, train, validate

BART = ("--max-source-positions", 64, "--max-target-positions", 64)


@pytest.fixture(scope="module")
def checkpoint(corpus, tmp_path_factory):
    """A post-LayerNorm model, whose --eval-bleu counts put NumPy values in the checkpoint."""
    folder = tmp_path_factory.mktemp("stock")
    train(corpus, folder, "--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 4}')
    return folder / "checkpoint_last.pt"


def learned(result, updates):
    return len(result.losses) == updates and all(map(math.isfinite, result.losses))


def test_generate_and_interactive_agree_on_a_post_norm_model(corpus, checkpoint):
    expected = generate(corpus, checkpoint).hypotheses
    sources = (corpus.parent / "test.src").read_text()
    actual = run("interactive", corpus, "--path", checkpoint, "--max-len-b", 12, stdin=sources).hypotheses
    assert len(expected) == 8
    assert actual == {index: (pytest.approx(score, abs=1e-4), text) for index, (score, text) in expected.items()}


def test_validate_gives_the_loss_that_training_saw(corpus, checkpoint):
    (record,) = validate(corpus, checkpoint).records("valid")
    assert record["valid_loss"] == load_checkpoint(checkpoint)["extra_state"]["val_loss"]


def test_two_ranks_resume_and_both_ddp_backends_agree(corpus, tmp_path):
    straight = train(corpus, tmp_path / "legacy", ranks=2)
    first = train(corpus, tmp_path, "--ddp-backend", "pytorch_ddp", "--max-update", 2, ranks=2)
    second = train(corpus, tmp_path, "--ddp-backend", "pytorch_ddp", ranks=2)
    assert learned(straight, 4)
    assert first.losses + second.losses == pytest.approx(straight.losses, abs=1e-3)


@pytest.mark.parametrize("precision", [[], ["--ema-fp32"]])
def test_ema_starts_from_the_weights_of_a_checkpoint_without_one(corpus, checkpoint, tmp_path, precision):
    ema = ("--store-ema", "--ema-decay", 1, *precision)  # with this decay the average never moves
    train(corpus, tmp_path, "--restore-file", checkpoint, "--max-update", 5, *ema)
    start, end = load_checkpoint(checkpoint)["model"], load_checkpoint(tmp_path / "checkpoint_last.pt")
    name = "decoder.layers.0.fc1.weight"
    assert torch.equal(end["extra_state"]["ema"][name], start[name])
    assert not torch.equal(end["model"][name], start[name])


def test_fp16_overflow_on_a_cpu_skips_the_update(corpus, tmp_path):
    result = train(corpus, tmp_path, "--fp16", "--fp16-no-flatten-grads", "--fp16-init-scale", 2**16, "--max-update", 1)
    assert "gradient overflow detected" in result.stdout
    assert learned(result, 1)
    assert result.updates[0]["loss_scale"] < 2**16


def test_batch_buckets(corpus, tmp_path):
    assert learned(train(corpus, tmp_path, "--num-batch-buckets", 3), 4)


def test_removed_numpy_names_return_for_fairseq_only():
    run_python("""
import numpy as np, torch
from fairseq.data import TokenBlockDataset
from fairseq.data.data_utils import compute_mask_indices
assert len(TokenBlockDataset([torch.ones(3)] * 2, [3, 3], None, pad=1, eos=2, break_mode="eos")) == 2
assert compute_mask_indices((1, 100), None, 0.3, 5, no_overlap=True).any()
assert not hasattr(np, "int") and not hasattr(np, "float")
""")


def test_denoising_pretrains_bart(corpus, tmp_path):
    for suffix in ("bin", "idx"):
        for split in ("train", "valid"):
            shutil.copy(corpus / f"{split}.src-tgt.src.{suffix}", tmp_path / f"{split}.{suffix}")
    shutil.copy(corpus / "dict.src.txt", tmp_path / "dict.txt")
    noise = ("--task", "denoising", "--tokens-per-sample", 32, "--mask", 0.3, "--replace-length", 1, "--rotate", 0)
    assert learned(train(tmp_path, tmp_path, *noise, *BART, arch="bart_base"), 4)
    weights = load_checkpoint(tmp_path / "checkpoint_last.pt")["model"]
    assert len(weights["encoder.embed_positions.weight"]) == 64 + 2


def test_translation_from_pretrained_bart_trains_and_translates(corpus, tmp_path):
    task = ("--task", "translation_from_pretrained_bart", "--langs", "src,tgt", "-s", "src", "-t", "tgt")
    assert learned(train(corpus, tmp_path, *task, *BART, arch="mbart_base"), 4)
    assert len(generate(corpus, tmp_path / "checkpoint_last.pt", *task).hypotheses) == 8


def hydra_train(corpus, folder, *overrides, **options):
    (folder / "recipe.yaml").write_text(f"""# @package _group_
common: {{log_format: json, log_interval: 1}}
task: {{_name: translation, data: "{corpus}"}}
dataset: {{max_tokens: 200, num_workers: 0}}
optimization: {{max_update: 2, lr: [0.002]}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
criterion: {{_name: cross_entropy}}
checkpoint: {{save_dir: "{folder}"}}
model: {{_name: transformer, encoder_embed_dim: 16, decoder_embed_dim: 16, encoder_layers: 1, decoder_layers: 1}}
""")
    return run("hydra-train", "--config-dir", folder, "--config-name", "recipe", *overrides, **options)


def test_hydra_trains_saves_and_resumes_a_transformer(corpus, tmp_path):
    # A new interpreter, since this script imports hydra before fairseq.
    assert learned(hydra_train(corpus, tmp_path, fresh=True), 2)
    assert learned(hydra_train(corpus, tmp_path, "optimization.max_update=3"), 1)
    assert len(generate(corpus, tmp_path / "checkpoint_last.pt").hypotheses) == 8


WITHOUT_ARCHITECTURES = """
from lsaccel_startup.fairseq_repairs import hydra_train
hydra_train._apply_architecture = lambda cfg: None
"""


@pytest.mark.parametrize(("prelude", "hidden"), [("", 1024), (WITHOUT_ARCHITECTURES, 2048)], ids=["new", "begun"])
def test_hydra_builds_an_architectures_sizes_unless_the_run_began_without_them(corpus, tmp_path, prelude, hidden):
    named = "model._name=transformer_iwslt_de_en"
    hydra_train(corpus, tmp_path, named, prelude=prelude)
    resumed = hydra_train(corpus, tmp_path, named, "optimization.max_update=3", "common.user_dir=lsaccel")
    assert learned(resumed, 1) and "in the background" in resumed.output
    (model,), _ = load_model_ensemble([str(tmp_path / "checkpoint_last.pt")])
    layer = model.decoder.layers[0]
    assert (layer.fc1.weight.shape, layer.self_attn.num_heads) == ((hidden, 16), hidden // 256)


@pytest.mark.parametrize(("name", "width"), [("transformer_lm_gpt", 768), ("transformer_wmt_en_de_big", 1024)])
def test_hydra_keeps_what_is_given_and_takes_the_rest_from_the_architecture(tmp_path, name, width):
    cfg = OmegaConf.create(OmegaConf.to_container(OmegaConf.structured(FairseqConfig)))
    cfg.checkpoint.save_dir, cfg.model = str(tmp_path), {"_name": name, "decoder_layers": 1}
    initialize.add_defaults(cfg)
    assert (cfg.model.decoder_layers, cfg.model.decoder_embed_dim) == (1, width)


def test_hydra_reports_the_real_error(corpus, tmp_path):
    result = hydra_train(corpus, tmp_path, "dataset.valid_subset=absent", check=False)
    assert result.returncode == 1
    assert "Dataset not found: absent" in result.stderr
    assert "etype" not in result.stderr


def test_the_training_log_is_on_stdout_when_fairseq_was_imported_first(corpus, tmp_path):
    result = train(corpus, tmp_path, "--max-update", 1)
    assert "| train_inner |" in result.stdout
    assert "| train_inner |" not in result.stderr


def test_a_users_own_log_handler_is_kept():
    run_python("""
import logging
mine = logging.NullHandler()
logging.root.addHandler(mine)
import fairseq_cli.train
assert mine in logging.root.handlers
""")


def test_only_fairseq_configs_may_be_dataclass_defaults():
    result = run_python("""
from dataclasses import dataclass
from fairseq.dataclass import FairseqDataclass

for base in (FairseqDataclass, object):
    @dataclass
    class Inner(base):
        size: int = 1
    try:
        @dataclass
        class Outer(base):
            inner: Inner = Inner()
        print("accepted")
    except ValueError:
        print("refused")
""")
    assert result.stdout.split() == ["accepted", "refused" if sys.version_info >= (3, 11) else "accepted"]
