"""NeurST from the command line, fused and stock, on a task that is learnt in seconds."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from lsaccel.bench.training.with_neurst import measure_neurst
from tests.tf_ext.models import assert_close
from tests.tf_ext.runs import run, run_workers, weights, write_task

EXAMPLE = Path(__file__).parents[2] / "examples" / "neurst" / "multi30k.sh"
# Stock clips a table's gradient before it adds up the rows of a repeated word, so tables are left out here.
CLIPPING = ("--clip_norm", 0.05, "--freeze_variables", "modality.*weights")


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


def train(task, folder, *arguments, **options):
    return run("--config_paths", task[0], "--model_dir", folder, *arguments, **options)


def validator(task, every=20):
    settings = {
        **{"eval_steps": every, "eval_top_checkpoints_to_keep": 3, "eval_metric.class": "bleu"},
        **{"eval_dataset.class": "ParallelTextDataset", "eval_dataset.params": task[1]},
        **{"eval_search_method.class": "beam_search", "eval_search_method.params": {"maximum_decode_length": 10}},
        "eval_criterion.class": "label_smoothed_cross_entropy",
    }
    return "--validator", "SeqGenerationValidator", "--validator.params", json.dumps(settings)


def prediction(task, folder, *arguments):
    arguments += ("--entry", "predict", "--model_dir", folder, "--batch_size", 16)
    arguments += ("--search_method", "beam_search", "--maximum_decode_length", 10)
    return *arguments, "--dataset", "ParallelTextDataset", "--dataset.params", json.dumps(task[1]), "--metric", "bleu"


def predict(task, folder, output, *arguments, **options):
    """The translations and their BLEU."""
    arguments = prediction(task, folder, *arguments)
    result = run(*arguments, "--output_file", output, "--save_metric", f"{output}.json", **options)
    assert result.fused == ("--stock" not in arguments)
    return output.read_text(), json.loads(Path(f"{output}.json").read_text())["sacre_bleu"]


@pytest.fixture(scope="module")
def stock(task, tmp_path_factory):
    """Ten updates of stock NeurST, then ten more: the first folder, and the second with its log."""
    first, second = (tmp_path_factory.mktemp("stock") / "model" for _ in range(2))
    assert not train(task, first, "--stock").fused
    shutil.copytree(first, second)
    return first, second, train(task, second, "--stock", *CLIPPING)


@pytest.mark.parametrize("how", ["command", "include", "by-name", "xla"])
def test_resuming_from_stock_gives_stocks_next_ten_updates(task, stock, tmp_path, how):
    folder = shutil.copytree(stock[0], tmp_path / "model")
    names = ("--model", "ls_transformer", "--criterion", "ls_label_smoothed_cross_entropy", "--optimizer", "ls_adam")
    arguments, module = {
        "command": ((), "lsaccel"),
        "include": (("--include", "lsaccel.tf_ext"), "neurst.cli.run_exp"),
        "by-name": (("--include", "lsaccel.tf_ext.neurst_plugin", *names), "neurst.cli.run_exp"),
        "xla": (("--enable_xla",), "lsaccel"),
    }[how]
    result = train(task, folder, *arguments, *CLIPPING, module=module)
    assert all(
        f"lsaccel.tf_ext.{part}" in result.output
        for part in ("neurst_plugin.models", "neurst_plugin.criterion", "adam")
    )
    assert result.fused and len(result.losses) == 10 and "NeurST's own layers" not in result.output
    np.testing.assert_allclose(result.losses, stock[2].losses, rtol=1e-4)
    assert tf.train.latest_checkpoint(folder).endswith("ckpt-20")
    assert tf.train.list_variables(str(folder)) == tf.train.list_variables(str(stock[1]))
    assert_close(weights(folder), weights(stock[1]), 1e-3)
    assert (folder / "model_configs.yml").read_text() == (stock[1] / "model_configs.yml").read_text()


@pytest.fixture(scope="module")
def stock_replicas(task, stock, tmp_path_factory):
    """Stock's next ten updates on two replicas of one machine: the log, and the weights."""
    folder = shutil.copytree(stock[0], tmp_path_factory.mktemp("replicas") / "model")
    result = train(task, folder, "--stock", "--update_cycle", 2, replicas=2)
    assert "num_replicas_in_sync=2" in result.output
    return result, weights(folder)


def test_two_replicas_train_as_stocks_do(task, stock, stock_replicas, tmp_path):
    folder = shutil.copytree(stock[0], tmp_path / "fused")
    result = train(task, folder, "--update_cycle", 2, replicas=2)
    assert "num_replicas_in_sync=2" in result.output
    np.testing.assert_allclose(result.losses, stock_replicas[0].losses, rtol=1e-4)
    assert_close(weights(folder), stock_replicas[1], 1e-3)


def test_two_workers_do_too_though_only_the_chief_sees_the_checkpoint(task, stock, stock_replicas, tmp_path):
    shutil.copytree(stock[0], tmp_path / "chief")
    flags = ("--config_paths", task[0], "--update_cycle", 2, "--model_dir")
    chief, other = run_workers((*flags, tmp_path / "chief"), (*flags, tmp_path / "other"))
    assert chief.fused and other.fused and "num_replicas_in_sync=2" in chief.output
    np.testing.assert_allclose(chief.losses, stock_replicas[0].losses, rtol=1e-4)
    assert tf.train.latest_checkpoint(tmp_path / "chief").endswith("ckpt-20")
    assert_close(weights(tmp_path / "chief"), stock_replicas[1], 1e-3)
    assert not [path for path in (tmp_path / "other").rglob("*") if path.is_file()]


def test_two_workers_share_out_shuffled_epochs_in_float16_then_validate_and_translate_in_one_folder(task, tmp_path):
    model, lines = tmp_path / "model", [" ".join(["w1"] * (1 + index % 7)) for index in range(16)]
    (tmp_path / "text").write_text("\n".join(lines) + "\n")
    files = json.dumps(dict.fromkeys(("src_file", "trg_file"), str(tmp_path / "text")))
    flags = ("--config_paths", task[0], "--model_dir", model, "--dtype", "float16", *validator(task, every=2))
    flags += ("--dataset", "ParallelTextDataset", "--dataset.params", files, "--shuffle_buffer", 16)
    flags += ("--batch_size", 16, "--train_epochs", 3, "--save_checkpoint_steps", 2)  # an epoch is one batch
    chief, other = run_workers(flags, flags, variables="WORKER_HOSTS")
    # Had the workers shuffled differently, their halves would not add up to the corpus.
    tokens = sum(len(line.split()) + 1 for line in lines)
    assert re.findall(r" - trg_real_tokens: (\d+)", chief.output) == [str(tokens)] * 3, chief.output[-6000:]
    scores = [re.findall(r"validation set: (\w+=[\d.]+)", each.output) for each in (chief, other)]
    assert scores[0] == scores[1] and any(score.startswith("NLL=") for score in scores[0])
    assert list(model.glob("best/ckpt-*.index")) and len(list(model.glob("train/events*"))) == 1

    alone, _ = predict(task, model, tmp_path / "alone", "--dtype", "float32")
    flags = prediction(task, model, "--dtype", "float32")
    run_workers((*flags, "--output_file", tmp_path / "chief"), (*flags, "--output_file", tmp_path / "other"))
    assert (tmp_path / "chief").read_text() == alone and not (tmp_path / "other").exists()


def test_update_cycle_equals_one_large_batch_and_frozen_variables_stay(task, stock, tmp_path):
    for name, flags in (("large", ()), ("cycle", ("--batch_size", 4, "--update_cycle", 16))):
        shutil.copytree(stock[0], tmp_path / name)
        train(task, tmp_path / name, *flags, "--freeze_variables", "Encoder")
    before, after = weights(stock[0]), weights(tmp_path / "cycle")
    assert_close(after, weights(tmp_path / "large"), 1e-3)
    assert all(np.array_equal(before[name], after[name]) == ("Encoder" in name) for name in before)


def test_float16_training_validation_averaging_and_search(task, tmp_path):
    model = tmp_path / "model"
    flags = validator(task)
    flags += ("--hparams_set", "transformer_32_1e_1d_2h_dp0.05", "--train_steps", 60, "--save_checkpoint_steps", 20)
    result = train(task, model, "--dtype", "float16", "--update_cycle", 2, *flags, replicas=2)
    assert result.fused and result.output.count("validation set: NLL") == 3
    average = ("--checkpoints", model, "--output_path", tmp_path / "average")
    run(*average, module="neurst.cli.avg_checkpoint")
    mean = tf.nest.map_structure(lambda *each: np.mean(each, 0), *(weights(model / f"ckpt-{n}") for n in (20, 40, 60)))
    (averaged_by_validator,) = (model / "best_avg").glob("ckpt-60-*.index")
    assert_close([weights(tmp_path / "average"), weights(averaged_by_validator.with_suffix(""))], [mean, mean])

    translations, bleu = predict(task, model, tmp_path / "stock", "--stock", "--dtype", "float32")
    assert bleu > 80
    assert predict(task, model, tmp_path / "fused", "--dtype", "float32", replicas=2)[0] == translations
    assert predict(task, f"{tmp_path / 'average'},{model}", tmp_path / "ensemble", "--enable_xla")[1] > 80


def test_stock_trains_in_float16_too(task, tmp_path):
    result = train(task, tmp_path, "--stock", "--dtype", "float16", "--train_steps", 30)
    assert not result.fused and result.losses[-1] < 0.9 * result.losses[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--enable_quant"], "--enable_quant. Run it without the fused kernels: lsaccel neurst --stock"),
        (["--distribution_strategy", "Horovod"], "Horovod is not supported"),
        (["--distribution_strategy", "{distribution_strategy: byteps}"], "use --distribution_strategy mirrored"),
    ],
)
def test_what_is_unsupported_is_refused_in_one_line(task, tmp_path, flags, message):
    result = train(task, tmp_path, *flags, check=False)
    last = result.output.splitlines()[-1]
    assert result.returncode == 1 and "Traceback" not in result.output
    assert last.startswith("lsaccel neurst: error:") and message in last


def test_a_model_with_no_fused_form_trains_as_stocks_and_the_log_says_so(task, stock, tmp_path):
    runs = {}
    for name, flags in (("stock", ["--stock"]), ("ours", [])):
        shutil.copytree(stock[0], tmp_path / name)
        runs[name] = train(
            task,
            tmp_path / name,
            *flags,
            "--model",
            "WaitkTransformer",
            "--task",
            "waitk_translation",
            "--wait_k",
            2,
            "--train_steps",
            3,
        )
    assert runs["ours"].output.count("WaitkTransformer runs on NeurST's own layers") == 1
    assert len(runs["ours"].losses) == 3
    np.testing.assert_allclose(runs["ours"].losses, runs["stock"].losses, rtol=1e-4)


@pytest.fixture
def little_text(real_data, tmp_path):
    for split, count in (("train", 300), ("valid", 8), ("test", 8)):
        for language in ("en", "de"):
            with gzip.open(real_data / "multi30k" / f"{split}.{language}.gz") as text:
                (tmp_path / f"{split}.{language}.gz").write_bytes(gzip.compress(b"".join(text.readlines()[:count])))
    return tmp_path


def test_the_example_goes_from_raw_text_to_scores(little_text):
    work = little_text / "work here"
    environment = {**os.environ, "HPARAMS_SET": "transformer_16_1e_1d_2h", "PRECISION": "fp32", "VOCAB_SIZE": "200"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = ["--train_steps", "10", "--save_checkpoint_steps", "10", "--batch_size", "256"]
    result = subprocess.run([EXAMPLE, little_text, work, *flags], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "All variables matched with checkpoint" in result.stderr
    assert (work / "translations.de").read_text().count("\n") == 8
    assert "sacre_bleu" in json.loads((work / "scores.json").read_text())


def test_the_benchmark_gives_both_sides_the_same_words(little_text):
    options = {"hparams_set": "transformer_16_1e_1d_2h", "dtype": "float32", "vocab_size": 200, "updates": 2}
    rows = measure_neurst(little_text, max_tokens=[128], variants=["stock", "lsaccel-xla"], **options)
    stock, fused = (row["words_per_second"] * row["ms_per_update"] / 1000 for row in rows)
    assert 32 < stock <= 256 and fused == pytest.approx(stock)
