"""Every flag of stock's Transformer and criterion, through `fairseq-train`, against stock."""

import argparse
import re
from pathlib import Path

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from fairseq.dataclass import configs
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models.transformer import TransformerConfig
from fairseq.models.transformer_lm import TransformerLanguageModelConfig
from fairseq.optim.adam import FairseqAdamConfig

from tests.fairseq_ext.models import FUSED, FUSED_MODEL, compare_training, said
from tests.support import fairseq_runs
from tests.support.fairseq_runs import TINY_MODEL, train

WHOLE = None
# Name -> flags, and what the log must say if model and loss do not run as one step. A dropout rate of 1 has one mask.
CASES = {
    "learned positions": (
        "--encoder-learned-pos --decoder-learned-pos --max-source-positions 13 --max-target-positions 30 "
        "--layernorm-embedding --no-scale-embedding --activation-fn gelu --export --min-params-to-wrap 5",
        WHOLE,
    ),
    "no positions": (
        "--no-token-positional-embeddings --activation-fn gelu_accurate --left-pad-source --left-pad-target "
        "--decoder-normalize-before --no-decoder-final-norm --share-decoder-input-output-embed",
        WHOLE,
    ),
    "unlike sides": (
        "--encoder-embed-dim 15 --encoder-attention-heads 3 --encoder-layers 3 --encoder-ffn-embed-dim 7 "
        "--decoder-embed-dim 22 --decoder-attention-heads 1 --decoder-layers 1 --decoder-ffn-embed-dim 33 "
        "--encoder-normalize-before --activation-fn tanh",
        WHOLE,
    ),
    "loss": (
        "--label-smoothing 0.2 --sentence-avg --ignore-prefix-size 2 --report-accuracy --update-freq 2 "
        "--clip-norm 0.5 --share-all-embeddings --activation-fn linear",
        WHOLE,
    ),
    "plain cross-entropy": ("--criterion cross_entropy --sentence-avg --checkpoint-activations", WHOLE),
    "attention dropout": ("--attention-dropout 1 --encoder-embed-path VECTORS", WHOLE),
    "activation dropout": ("--activation-dropout 1 --decoder-embed-path VECTORS", WHOLE),
    "dropout": ("--dropout 1 --layernorm-embedding", WHOLE),
    "LayerDrop": ("--encoder-layerdrop 0.4 --decoder-layerdrop 0.4 --max-update 8 --update-freq 2", WHOLE),
    "projections": ("--decoder-output-dim 14", "--decoder-output-dim"),
    "offloading": ("--offload-activations --encoder-normalize-before", "--offload-activations"),
    "no cross-attention": ("--no-cross-attention", "cross-attention"),
    "cross-self-attention": ("--cross-self-attention", "2 left as stock: --cross-self-attention"),
    "adaptive softmax": (
        "--adaptive-softmax-cutoff 20,40 --adaptive-softmax-factor 2 --adaptive-softmax-dropout 0 "
        "--criterion adaptive_loss --ddp-backend legacy_ddp",
        "criterion: left as stock (AdaptiveLoss",
    ),
    "product quantisation": ("--quant-noise-pq 0.1 --quant-noise-pq-block-size 4", "--quant-noise-pq"),
}
if "merge_src_tgt_embed" in TransformerConfig.__dataclass_fields__:
    CASES["merged embeddings"] = ("--merge-src-tgt-embed", WHOLE)
LANGUAGE_MODEL_CASES = {
    "plain": ("--share-decoder-input-output-embed --add-bos-token --relu-dropout 1", WHOLE),
    "sentences": ("--sample-break-mode eos --decoder-learned-pos --tokens-per-sample 40", WHOLE),
    "normformer": ("--scale-attn --scale-heads --scale-fc --scale-resids", "model: "),  # stock may drop these
    "narrow input": ("--decoder-input-dim 10", "--decoder-input-dim"),
    "adaptive": (
        "--adaptive-input --adaptive-input-cutoff 20,40 --adaptive-input-factor 2 --adaptive-softmax-cutoff 20,40 "
        "--adaptive-softmax-factor 2 --tie-adaptive-weights --tie-adaptive-proj --criterion adaptive_loss "
        "--ddp-backend legacy_ddp",
        "model: fused (2 of 2 layers)",
    ),
    "characters": (
        "--character-embeddings --character-filters [(1,4),(2,4)] --character-embedding-dim 3 "
        "--char-embedder-highway-layers 1",
        "CharacterTokenEmbedder stands in for Embedding",
    ),
}
LANGUAGE_MODEL = "--decoder-layers 2 --decoder-embed-dim 24 --decoder-ffn-embed-dim 40 --decoder-attention-heads 2"
LANGUAGE_MODEL += " --decoder-input-dim 24 --decoder-output-dim 24 --task language_modeling --tokens-per-sample 16"
KEEPING = "--encoder-layers-to-keep 0,2 --decoder-layers-to-keep 1"
# Stock cannot run these on its own: they need xFormers, a GPU, several GPUs, or a model that reads them.
UNRUNNABLE = {
    *("--encoder-xformers-att-config", "--decoder-xformers-att-config"),
    *("--base-layers", "--base-sublayers", "--base-shuffle", "--char-inputs", "--quant-noise-scalar"),
}


def assert_path(run, note):
    log = said(run)
    if note is WHOLE:
        assert "model: fused" in log and "criterion: fused" in log
        assert "stock" not in log and "without CUDA graphs" not in log and "path: model and loss run as one step" in log
    else:
        assert note in log


@pytest.mark.parametrize("name", CASES)
def test_translation_flags_act_as_in_stock(name, corpus, tmp_path):
    flags, note = CASES[name]
    if "--left-pad-target" in flags and torch.__version__ < "2.5":
        pytest.skip("there is no stock run to compare with: torch 2.4's attention gives NaN for left-padded targets")
    vectors = tmp_path / "vectors.txt"
    vectors.write_text("2 24\n" + "".join(f"{word} {' '.join(['0.5'] * 24)}\n" for word in ("s1", "t1")))
    run = compare_training(corpus, tmp_path, *(vectors if flag == "VECTORS" else flag for flag in flags.split()))
    assert_path(run, note)


@pytest.fixture(scope="module")
def text(corpus, tmp_path_factory):
    """The corpus' target side, as a language model's data."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "dict.txt").symlink_to(corpus / "dict.tgt.txt")
    for path in corpus.glob("*.src-tgt.tgt.*"):
        (folder / path.name.replace(".src-tgt.tgt", "")).symlink_to(path)
    return folder


@pytest.mark.parametrize("name", LANGUAGE_MODEL_CASES)
def test_language_model_flags_act_as_in_stock(name, text, tmp_path):
    flags, note = LANGUAGE_MODEL_CASES[name]
    flags = f"--criterion cross_entropy {flags}".split()
    options = {"arch": "transformer_lm", "model": LANGUAGE_MODEL.split(), "ls_arch": name != "sentences"}
    assert_path(compare_training(text, tmp_path, *flags, **options), note)


def test_a_language_model_is_evaluated_as_by_stock(text, tmp_path):
    train(text, tmp_path, *FUSED, arch="transformer_lm", model=LANGUAGE_MODEL.split())
    flags = (text, "--path", tmp_path / "checkpoint_last.pt", "--tokens-per-sample", 16, "--context-window", 5)
    runs = [fairseq_runs.run("eval-lm", *flags, "--max-tokens", 64, *more) for more in (FUSED_MODEL, ())]
    found, wanted = (float(re.findall(r"Loss \(base 2\): ([\d.]+)", run.output)[0]) for run in runs)
    assert found == pytest.approx(wanted, abs=1.1e-4) and "model: fused" in said(runs[0])


def test_layers_to_keep_prunes_a_checkpoint_as_in_stock(corpus, tmp_path):
    train(corpus, tmp_path / "deep", *FUSED, "--encoder-layers", 3)
    flags = ("--finetune-from-model", tmp_path / "deep" / "checkpoint_last.pt", *KEEPING.split())
    run = compare_training(corpus, tmp_path, *flags, ls_arch=True)
    assert "3 of 3 layers" in said(run)
    assert_path(run, WHOLE)


def flags_of(*dataclasses):
    parser = argparse.ArgumentParser(add_help=False)
    for dataclass in dataclasses:
        gen_parser_from_dataclass(parser, dataclass(), with_prefix="")
    return {action.option_strings[0] for action in parser._actions}


MODEL_CONFIGS = (TransformerConfig, TransformerLanguageModelConfig, LabelSmoothedCrossEntropyCriterionConfig)


def test_every_flag_of_the_models_and_the_criterion_is_compared_with_stock():
    cases = [flags for flags, _ in (*CASES.values(), *LANGUAGE_MODEL_CASES.values())]
    compared = {*" ".join([*cases, KEEPING, LANGUAGE_MODEL]).split(), *TINY_MODEL}
    assert flags_of(*MODEL_CONFIGS) - compared - UNRUNNABLE == set()


def test_every_flag_has_its_row_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "fairseq.md").read_text(encoding="utf-8")
    rows = [line for line in manual.partition("\n## Flags")[2].splitlines() if line.startswith("|")]
    listed = {flag for row in rows for flag in re.findall(r"`(--[\w-]+)", row)}
    general = (configs.CommonConfig, configs.DistributedTrainingConfig, configs.OptimizationConfig, configs.EMAConfig)
    assert flags_of(*MODEL_CONFIGS, FairseqAdamConfig, *general) - listed == set()
