"""`lsaccel export`, and what stock fairseq and CTranslate2 do with its result."""

import importlib.util
import json
import math
import re

import pytest
import torch

from tests.fairseq_ext.optimizer_runs import (
    FLATTEN_ON_CPU,
    FP16,
    FROZEN_AND_LEARNING_CRITERION,
    LS_NAMES,
    LSACCEL,
    STEADY,
    WITHOUT_COPIES,
    column,
    drift,
    last,
    weights,
)
from tests.support.fairseq_runs import generate, load_checkpoint, run, run_python, train

OTHER_OPTIMIZER = (*FP16, "--optimizer", "adamax", "--adamax-eps", 1e-4)


@pytest.mark.parametrize(
    ("flags", "options", "prelude", "limit"),
    [
        pytest.param((*STEADY, "--decoder-layerdrop", 0.3), (), "", 1e-3, id="fp32"),
        pytest.param((*STEADY, *FP16, "--share-all-embeddings"), (), FLATTEN_ON_CPU, 0.05, id="fp16"),
        pytest.param((*STEADY, *FP16, "--fp16-no-flatten-grads"), (), "", 0.05, id="fp16-unflattened"),
        pytest.param((*STEADY, *FP16), ("--no-weight-copies",), FLATTEN_ON_CPU + WITHOUT_COPIES, 0.05, id="git"),
        pytest.param(OTHER_OPTIMIZER, (), FLATTEN_ON_CPU, 0.05, id="adamax"),
    ],
)
def test_stock_resumes_from_an_export(corpus, tmp_path, flags, options, prelude, limit):
    ours, exported = (*LSACCEL, *LS_NAMES, *flags), tmp_path / "new" / "stock.pt"
    train(corpus, tmp_path / "ours", *ours, "--max-update", 3, prelude=FLATTEN_ON_CPU)
    run("lsaccel", "export", last(tmp_path / "ours"), exported, *options)
    assert list(exported.parent.iterdir()) == [exported]
    assert not re.search("'(ls_|lsaccel')", repr(load_checkpoint(exported)["cfg"]))
    stock = train(corpus, tmp_path / "stock", *flags, "--restore-file", exported, "--max-update", 6, prelude=prelude)
    train(corpus, tmp_path / "ours", *ours, "--max-update", 6, prelude=FLATTEN_ON_CPU)
    assert column(stock, "num_updates") == [4, 5, 6]
    assert drift(last(tmp_path / "stock"), last(tmp_path / "ours"), exported) < limit


def test_a_partly_frozen_run_goes_from_stock_to_lsaccel_and_back(corpus, tmp_path):
    flags, prelude = (*FP16, *STEADY, "--store-ema"), FLATTEN_ON_CPU + FROZEN_AND_LEARNING_CRITERION
    start, exported = tmp_path / "start.pt", tmp_path / "exported.pt"
    train(corpus, tmp_path / "stock", *flags, "--max-update", 2, prelude=prelude)
    start.write_bytes(last(tmp_path / "stock").read_bytes())
    train(corpus, tmp_path / "stock", *flags, "--max-update", 6, prelude=prelude)

    train(corpus, tmp_path / "ours", *flags, *LSACCEL, "--restore-file", start, "--max-update", 4, prelude=prelude)
    back = (*flags, "--max-update", 6, "--restore-file")
    refused = train(corpus, tmp_path / "back", *back, last(tmp_path / "ours"), prelude=prelude, check=False)
    assert refused.returncode and "parameter group that doesn't match the size" in refused.stderr
    run("lsaccel", "export", last(tmp_path / "ours"), exported)
    train(corpus, tmp_path / "back", *back, exported, prelude=prelude)
    assert drift(last(tmp_path / "back"), last(tmp_path / "stock"), start) < 0.05


def test_stock_resumes_from_an_exported_bart(corpus, tmp_path):
    flags, exported = (*STEADY, "--attention-dropout", 0, "--relu-dropout", 0), tmp_path / "stock.pt"
    train(corpus, tmp_path / "ours", *LSACCEL, *flags, "--max-update", 2, arch="ls_bart_base")
    run("lsaccel", "export", last(tmp_path / "ours"), exported)
    stock = train(corpus, tmp_path / "stock", *flags, "--restore-file", exported, arch="bart_base")
    train(corpus, tmp_path / "ours", *LSACCEL, *flags, arch="ls_bart_base")
    assert column(stock, "num_updates") == [3, 4]
    assert drift(last(tmp_path / "stock"), last(tmp_path / "ours"), exported) < 1e-3


def test_a_language_model_trained_through_hydra_is_exported(corpus, tmp_path):
    data, text = tmp_path / "data", corpus.parent / "train.tgt"
    run("preprocess", "--only-source", "--trainpref", text, "--validpref", text, "--testpref", text, "--destdir", data)
    sizes = {"layers": 1, "embed_dim": 8, "input_dim": 8, "output_dim": 8, "ffn_embed_dim": 8, "attention_heads": 2}
    config = {
        "common": {"user_dir": "lsaccel"},
        "task": {"_name": "language_modeling", "data": str(data), "tokens_per_sample": 20},
        "model": {"_name": "ls_transformer_lm", **{f"decoder_{name}": size for name, size in sizes.items()}},
        "criterion": {"_name": "ls_label_smoothed_cross_entropy"},
        "optimizer": {"_name": "ls_adam", "adam_betas": [0.9, 0.98]},
        "lr_scheduler": {"_name": "fixed"},
        "optimization": {"max_update": 2},
        "dataset": {"max_tokens": 200, "num_workers": 0},
        "checkpoint": {"save_dir": str(tmp_path)},
    }
    (tmp_path / "lm.yaml").write_text("# @package _group_\n" + json.dumps(config))
    run("hydra-train", "--config-dir", tmp_path, "--config-name", "lm")
    run("lsaccel", "export", last(tmp_path), tmp_path / "stock.pt")
    assert "Perplexity" in run("eval-lm", data, "--path", tmp_path / "stock.pt", "--max-tokens", 200).output
    flags = [part for name, size in sizes.items() for part in (f"--decoder-{name.replace('_', '-')}", size)]
    flags += ["--task", "language_modeling", "--tokens-per-sample", 20, "--restore-file", tmp_path / "stock.pt"]
    assert column(train(data, tmp_path / "stock", arch="transformer_lm", model=flags), "num_updates") == [3, 4]


CONVERT_AND_SCORE = """
import json, sys
import ctranslate2
checkpoint, data, folder, source, target = sys.argv[1:]
ctranslate2.converters.FairseqConverter(checkpoint, data, unsafe_deserialization=True).convert(folder)
pairs = [[line.split() for line in open(path)] for path in (source, target)]
results = ctranslate2.Translator(folder, compute_type="float32").score_batch(*pairs)
print(json.dumps([sum(result.log_probs) / len(result.log_probs) for result in results]))
"""


def test_ctranslate2_converts_an_export_and_gives_fairseqs_scores(corpus, tmp_path):
    if importlib.util.find_spec("ctranslate2") is None:
        pytest.skip("ctranslate2 is not installed")
    exported = tmp_path / "stock.pt"
    train(corpus, tmp_path, *LSACCEL, *LS_NAMES, "--no-save-optimizer-state")
    assert "without optimizer state" in run("lsaccel", "export", last(tmp_path), exported).stdout
    texts = corpus.parent / "test.src", corpus.parent / "test.tgt"
    scores = json.loads(
        run_python(CONVERT_AND_SCORE, exported, corpus, tmp_path / "ct2", *texts).stdout.splitlines()[-1]
    )
    stock = generate(corpus, exported, "--score-reference").hypotheses
    assert scores == pytest.approx([stock[index][0] * math.log(2) for index in range(8)], rel=1e-4)


def test_an_average_is_the_mean_of_stocks_checkpoints_and_ours(corpus, tmp_path):
    flags = ("--share-all-embeddings", "--save-interval-updates", 1, "--disable-validation")
    train(corpus, tmp_path, *flags, "--max-update", 1)
    train(corpus, tmp_path, *flags, *LSACCEL, *LS_NAMES, "--max-update", 3)
    paths = sorted(tmp_path.glob("checkpoint_1_*.pt"), reverse=True)
    assert "average of 3" in run("lsaccel", "export", *paths, tmp_path / "mean.pt").stdout
    torch.testing.assert_close(weights(tmp_path / "mean.pt"), sum(map(weights, paths)) / 3)
    mean = load_checkpoint(tmp_path / "mean.pt")
    assert "last_optimizer_state" not in mean and mean["optimizer_history"][-1]["num_updates"] == 3
    assert len(generate(corpus, tmp_path / "mean.pt", "--beam", 1).hypotheses) == 8


SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pt out.pt", "absent.pt: No such file"),
        ("cut.pt out.pt", "truncated"),
        ("tensors.pt out.pt", "not a fairseq checkpoint"),
        ("tensors.pt link.pt", "is the input"),
        (". checkpoint_last.pt", "is the input"),
        ("wider.pt checkpoint_last.pt", "is another checkpoint of the same run"),
        ("wider.pt dict.en.txt", "is prepared data"),
        ("tensors.pt .", "is a folder"),
        ("checkpoint_last.pt . --folder", "not an empty folder"),
        ("checkpoint_last.pt wider.pt cut.pt", "cut.pt exists"),
        ("checkpoint_last.pt wider.pt out.pt", "not the same model: weight is [9999] and [10000]"),
        ("checkpoint_last.pt out.pt --data .", "are for --folder"),
        ("checkpoint_last.pt cut.pt", "cannot write cut.pt: File too large"),
    ],
)
def test_mistakes_get_one_line_and_leave_the_files_alone(tmp_path, arguments, message):
    for name, size in (("checkpoint_last.pt", 9999), ("wider.pt", 10000)):
        torch.save({"model": {"weight": torch.ones(size)}, "cfg": {}}, tmp_path / name)
    torch.save({"weight": torch.ones(99)}, tmp_path / "tensors.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "tensors.pt").read_bytes()[:500])
    (tmp_path / "link.pt").symlink_to("tensors.pt")
    (tmp_path / "dict.en.txt").write_text("dog 1\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("lsaccel", "export", *arguments.split(), cwd=tmp_path, prelude=SMALL_DISK, check=False)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
