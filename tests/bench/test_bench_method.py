"""The batches, the arithmetic of the figures, and that the baselines do the same work."""

import json
import pickle

import numpy as np
import pynvml
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lsaccel.bench.harness import timing
from lsaccel.bench.harness.sensors import Sensors
from lsaccel.bench.harness.workers import Task, WorkerPool
from lsaccel.bench.quality.recipes import MUON, Recipe, Run
from lsaccel.bench.training import corpus as corpora
from lsaccel.bench.training import limit
from lsaccel.bench.training import with_pytorch as pytorch_train
from lsaccel.bench.training.batches import batches_for, representative
from lsaccel.bench.training.workload import Cell, Timing, find_model
from lsaccel.errors import UserError
from tests.support.fairseq_runs import run_python


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("bench")
    data = corpora.with_vocabulary(corpora.seeded_corpus(scratch / "corpus", 96, 1500), 96, scratch)
    return Cell("stock", find_model("small"), 128, data, 96, "fp32", timing=Timing(0, 1, 2), compile_mode="off")


def test_seeded_sentences_repeat_and_have_the_lengths_of_news(cell, tmp_path):
    again = corpora.seeded_corpus(tmp_path / "again", 96, 1500)
    tokens = np.fromfile(f"{again.stems[1]}.bin", np.uint16)
    assert tokens.tobytes() == (cell.data / "train.source-target.target.bin").read_bytes()
    assert set(tokens) == {2, *range(4, 96)}
    assert batches_for(cell).mean_lengths == pytest.approx((27, 29), abs=1)


def test_a_prepared_folder_is_recognised(corpus, tmp_path):
    found = corpora.prepared_corpus(corpus)
    assert found.vocabulary == 4 + len((corpus / "dict.src.txt").read_text().splitlines())
    assert corpora.prepared_corpus(corpus, ("tgt", "src")).stems == found.stems[::-1]
    with pytest.raises(UserError, match="train.en-de"):
        corpora.prepared_corpus(corpus, ("en", "de"))
    with pytest.raises(UserError, match="too small"):
        corpora.with_vocabulary(found, 10, tmp_path)


def test_chosen_batches_span_the_epoch_and_have_its_mean_size():
    words = np.random.default_rng(0).integers(200, 512, 5000)
    chosen = representative(words, 8)
    assert (chosen * 8 // 5000).tolist() == list(range(8))
    assert words[chosen].mean() == pytest.approx(words.mean(), rel=0.01)
    assert representative(words[:1], 3).tolist() == [0, 0, 0]


WATCHED_RUN = """
import json, pickle, sys
from lsaccel.bench.training import with_fairseq as fairseq_train

cell, step, seen = pickle.loads(bytes.fromhex(sys.argv[1])), fairseq_train.Trainer.train_step, []

def watched(trainer, samples, *args, **options):
    log = step(trainer, samples, *args, **options)
    sides = [(sample["net_input"]["src_tokens"], sample["target"]) for sample in samples]
    tokens = [[int((side != 1).sum()) for side in pair] for pair in sides]
    seen.append([tokens, float(log["sample_size"])])
    return log

fairseq_train.Trainer.train_step = watched
print(json.dumps([fairseq_train.measure(cell), seen]))
"""


@pytest.mark.parametrize("system", ["stock", "fused-adam", "lsaccel"])
def test_the_trainer_is_fed_the_counted_batches_and_counts_the_same_words(cell, system):
    cell = cell._replace(system=system, model=cell.model.shallow(), max_tokens=3000)
    cell = cell._replace(update_freq=2, timing=Timing(0, 1, 3))
    row, seen = json.loads(run_python(WATCHED_RUN, pickle.dumps(cell).hex()).stdout.splitlines()[-1])
    assert (row["optimizer"] == "TorchFusedAdam") == (system == "fused-adam")
    updates, words = zip(*seen, strict=True)
    assert [tuple(batch) for update in updates for batch in update] == batches_for(cell).tokens * 2
    assert (row["words_per_update"], row["timed_updates"]) == (np.mean(words), 2)


@pytest.mark.parametrize("name", ["6e6d", "base", "iwslt"])
def test_models_are_fairseqs_architectures(name):
    from argparse import Namespace

    from fairseq.models import ARCH_CONFIG_REGISTRY

    model, stock = find_model(name), Namespace()
    ARCH_CONFIG_REGISTRY[model.arch](stock)
    for side in ("encoder", "decoder"):
        names = ("embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before", "layers")
        sizes = [getattr(stock, f"{side}_{name}") for name in names]
        assert sizes == [model.width, model.hidden, model.heads, model.pre_norm, 6]
    assert (stock.dropout, stock.attention_dropout, stock.activation_dropout) == (
        model.dropout,
        *[model.inner_dropout] * 2,
    )


def test_transformer_big_has_210_million_parameters():
    assert round(find_model("6e6d").parameters(32768) / 1e6) == 210


@pytest.mark.parametrize("pre_norm", [True, False])
def test_the_limit_multiplies_what_a_real_step_multiplies(cell, pre_norm):
    cell = cell._replace(model=cell.model._replace(encoder_layers=3, pre_norm=pre_norm))
    training = pytorch_train.Training(cell, "math")
    with FlopCounterMode(display=False) as counter:
        training.update()
    counts = counter.get_flop_counts()["Global"]
    sentences, *lengths = pytorch_train.shape_for(cell)
    tokens = [sentences * length for length in lengths]
    expected = sum(6 * tokens[side] * rows * columns for side, rows, columns in limit.matrices(cell.model, 96))
    assert counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm] == expected
    assert sum(weight.numel() for weight in training.weights) == cell.model.parameters(96)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_plain_pytorch_updates_every_weight(cell, precision):
    training = pytorch_train.Training(cell._replace(precision=precision, update_freq=2), "math")
    before = [master.detach().clone() for master in training.masters]
    training.update()
    for old, master, weight in zip(before, training.masters, training.weights, strict=True):
        assert master.dtype == torch.float32 and not torch.equal(old, master)
        assert torch.equal(master.to(weight.dtype), weight)


def test_two_layers_and_the_loss_compile_once_for_all_depths(cell, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    cell = cell._replace(compile_mode="static")
    pytorch_train.measure(cell)
    assert len(graphs) == 3


def test_warm_up_and_disturbed_repeats_are_not_timed(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(timing.turn, "take", lambda: now.append(now.pop() + 50))
    windows = timing.Windows(Timing(seconds=1, repeats=3), clock=lambda: now[0])
    for seconds, disturbed in [
        (9, True),
        (7, False),
        (0.5, False),
        (3, True),
        *[(0.5, False)] * 2,
        (2, False),
        (1, False),
    ]:
        assert not windows.done
        now[0] += seconds
        windows.end_pass(disturbed)
    assert windows.done
    row = windows.summary(words=1000, updates=4)
    assert row["repeats"] == [2000, 500, 1000] and row["words_per_second"] == 1000 and row["spread"] == 1.5
    assert (row["ms_per_update"], row["timed_updates"]) == (250, 16)
    assert windows.summary(1000, 4, extra_seconds=1)["words_per_second"] == 500


def test_a_run_that_never_settles_is_an_error():
    windows = timing.Windows(Timing())
    with pytest.raises(RuntimeError, match="did not settle"):
        for _ in range(100):
            windows.end_pass(skipped=True)


def test_sensors_report_only_the_timed_spans(monkeypatch):
    answers = {
        "Init": None,
        "DeviceGetHandleByUUID": 0,
        "SystemGetDriverVersion": "580",
        "DeviceGetPowerUsage": 500_000,
    }
    for name in (*answers, "DeviceGetClockInfo", "DeviceGetCurrentClocksThrottleReasons"):
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, name=name: answers[name])
    sensors = Sensors("GPU-1")
    for moment, cause in enumerate([0, 0, 4, 4, 4, 0, 0]):
        answers |= {"DeviceGetClockInfo": 1980 - 100 * cause, "DeviceGetCurrentClocksThrottleReasons": cause | 1}
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda moment=moment: moment)
            sensors.read()
    assert sensors.during([(1, 2), (3, 4)]) == {"sm_mhz": 1580, "watts": 500, "throttled": {"power cap": 0.75}}
    assert sensors.during([(10, 11)]) is None


def test_the_log_the_first_updates_and_a_curve_are_measured(cell, corpus, tmp_path):
    cell = cell._replace(system="lsaccel", model=cell.model.shallow(), timing=Timing(0, 2, 1))
    tiny = (*cell.model.fairseq_flags(), "--max-tokens=512", "--eval-bleu-args", '{"beam":1,"max_len_b":3}')
    run = Run("multi30k", corpus, Recipe(MUON, 1, 1e-3), 1, more_flags=tiny)
    tasks = [cell.task("logged"), cell.task("start"), Task("quality", {}, "tests.bench.bench_tasks:brief_quality", run)]
    logged, start, quality = (row for _, row in WorkerPool(tmp_path).run(tasks))
    assert len(logged["repeats"]) == 2 and start["updates"] == 2
    assert [point["updates"] for point in quality["curve"]] == [1] and quality["update_ms"] > 0
