"""The `ls_` names, the one flag, other models and tasks, and generation, through fairseq's commands against stock."""

import re
import shutil

import pytest

from tests.fairseq_ext.models import CALM_ADAM, FUSED, FUSED_MODEL, assert_same_run, compare_training, said
from tests.fairseq_ext.trainer_runs import AMP_ON_A_CPU, STAND_IN_GRAPHS
from tests.support import fairseq_runs
from tests.support.fairseq_runs import generate, load_checkpoint, make_corpus, train, validate

LS_NAMES = ("--criterion", "ls_label_smoothed_cross_entropy", "--optimizer", "ls_adam")
ODD_SIZES = (
    *("--encoder-layers", 2, "--decoder-layers", 3, "--encoder-embed-dim", 21, "--decoder-embed-dim", 21),
    *("--encoder-ffn-embed-dim", 43, "--decoder-ffn-embed-dim", 29),
    *("--encoder-attention-heads", 3, "--decoder-attention-heads", 7),
)
PRE_NORM = ("--encoder-normalize-before", "--decoder-normalize-before")
ALL_FUSED = (
    r"model: fused \((\d+) of \1 layers\)\ncriterion: fused\nrunning the CPU path[^\n]*\noptimizer: fused\n"
    r"path: model and loss run as one step[^\n]*$"
)


@pytest.mark.parametrize("tying", [(), ("--share-all-embeddings",)], ids=["untied", "tied"])
@pytest.mark.parametrize("norms", [(), PRE_NORM], ids=["post", "pre"])
def test_a_dozen_updates_from_a_stock_checkpoint_are_stocks(norms, tying, corpus, tmp_path):
    flags = (*norms, *tying, "--label-smoothing", 0.1, "--weight-decay", 0.01)
    train(corpus, tmp_path / "start", *flags, "--seed", 7, model=ODD_SIZES)
    flags += ("--finetune-from-model", tmp_path / "start" / "checkpoint_last.pt", "--max-update", 12)
    run = compare_training(corpus, tmp_path, *flags, ours=LS_NAMES, ls_arch=True, model=ODD_SIZES)
    assert len(run.losses) == 12
    assert re.match(ALL_FUSED, said(run))


def test_every_stock_architecture_has_a_twin_with_its_sizes():
    code = """
from fairseq import models
stock = {name: list(models.ARCH_MODEL_INV_REGISTRY[name]) for name in ("transformer", "bart", "transformer_lm")}
from lsaccel.fairseq_ext import activate
activate(), activate()
for name, architectures in stock.items():
    assert sorted(models.ARCH_MODEL_INV_REGISTRY[f"ls_{name}"]) == sorted(f"ls_{each}" for each in architectures)
    for each in set(architectures) - {"transformer_lm"}:
        assert models.ARCH_CONFIG_REGISTRY[f"ls_{each}"] is models.ARCH_CONFIG_REGISTRY[each]
        print(f"ls_{each}")
"""
    names = set(fairseq_runs.run_python(code).stdout.split())
    assert {"ls_transformer_wmt_en_de_big_t2t", "ls_bart_large", "ls_mbart_large", "ls_transformer_lm_gpt"} <= names


@pytest.fixture(scope="module")
def stock_run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return train(corpus, folder, *CALM_ADAM), folder


@pytest.mark.parametrize("chosen", ["model", "criterion", "criterion,optimizer", "model,criterion", "none"])
def test_the_option_picks_the_parts(chosen, corpus, stock_run, tmp_path):
    run = train(corpus, tmp_path, *FUSED, *CALM_ADAM, "--lsaccel-parts", chosen, "--lsaccel-no-graphs")
    assert_same_run(run, stock_run[0], tmp_path, stock_run[1])
    for part in ("model", "criterion", "optimizer"):
        assert f"{part}: {'fused' if part in chosen else 'left as stock (it is not among the chosen parts)'}" in said(
            run
        )
    if chosen == "model,criterion":
        assert len(generate(corpus, tmp_path / "checkpoint_last.pt").hypotheses) == 8


def test_a_misspelt_part_is_refused(corpus, tmp_path):
    run = train(corpus, tmp_path, *FUSED, "--lsaccel-parts", "modle", check=False)
    assert run.returncode == 2 and "--lsaccel-parts takes 'none' or some of model,criterion,optimizer" in run.stderr


HYDRA_CONFIG = """# @package _global_
common: {log_format: json, log_interval: 1}
task: {_name: translation, data: DATA}
dataset: {max_tokens: 200, num_workers: 0}
distributed_training: {distributed_world_size: 1}
criterion: {_name: label_smoothed_cross_entropy, label_smoothing: 0.1}
optimizer: {_name: adam, adam_eps: 1.0e-4}
lr_scheduler: {_name: fixed}
optimization: {max_update: 4, lr: [0.002]}
model: {_name: transformer, activation_fn: relu, dropout: 0.0, attention_dropout: 0.0, activation_dropout: 0.0,
  encoder_embed_dim: 24, encoder_ffn_embed_dim: 40, encoder_layers: 2, encoder_attention_heads: 2,
  decoder_embed_dim: 24, decoder_ffn_embed_dim: 40, decoder_layers: 2, decoder_attention_heads: 2,
  decoder_input_dim: 24, decoder_output_dim: 24, encoder_layerdrop: 0.0, decoder_layerdrop: 0.0,
  quant_noise_pq: 0.0, quant_noise_scalar: 0.0, base_layers: 0}
"""
SHOW_GRAPHS = (
    STAND_IN_GRAPHS
    + """
from lsaccel.engine.run.stage import TrainingStep
call = TrainingStep.__call__
def show(step, *args):
    result = call(step, *args)
    print("graphs", step.replays > 0)
    return result
TrainingStep.__call__ = show
"""
)


def test_hydra_takes_the_flag_the_names_and_the_options(corpus, tmp_path):
    (tmp_path / "recipe.yaml").write_text(HYDRA_CONFIG.replace("DATA", str(corpus)))

    def hydra(name, *overrides, **options):
        where = ("--config-dir", tmp_path, "--config-name", "recipe", f"checkpoint.save_dir={tmp_path / name}")
        return fairseq_runs.run("hydra-train", *where, *overrides, prelude=SHOW_GRAPHS, **options)

    stock, ours = hydra("stock"), "common.user_dir=lsaccel"
    names = ("model._name=ls_transformer", "criterion._name=ls_label_smoothed_cross_entropy", "optimizer._name=ls_adam")
    named = hydra("named", ours, *names)
    picked = hydra("picked", ours, "+lsaccel.parts=[model,criterion]", "+lsaccel.graphs=false")
    assert_same_run(named, stock, tmp_path / "named", tmp_path / "stock")
    assert_same_run(picked, stock, tmp_path / "picked", tmp_path / "stock")
    assert re.match(ALL_FUSED, said(named)) and "graphs True" in named.stdout
    assert "optimizer: left as stock" in said(picked) and "graphs False" in picked.stdout
    assert "lsaccel.parts and lsaccel.graphs" in hydra("wrong", ours, "+lsaccel.graph=false", check=False).stderr


def test_the_flag_turns_graphs_off(corpus, tmp_path):
    run = train(corpus, tmp_path, *FUSED, "--lsaccel-no-graphs", prelude=SHOW_GRAPHS)
    assert set(re.findall(r"^graphs (\w+)", run.stdout, re.MULTILINE)) == {"False"}


USERS_CODE = """
import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import *
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import *
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

@register_criterion("twice", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Twice(LabelSmoothedCrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample, reduce)
        inputs = dict(sample["net_input"], src_tokens=sample["net_input"]["src_tokens"].flip(0))
        return loss + 0.01 * model(**inputs)[0].square().sum(), size, log

class Mixing(TransformerEncoder):
    def forward(self, *args, **kwargs):
        out = super().forward(*args, **kwargs)
        out["encoder_out"] = [out["encoder_out"][0] + out["encoder_states"][1]]
        return out

@register_model("mixing")
class MixingModel(TransformerModel):
    @classmethod
    def build_encoder(cls, args, dictionary, embed_tokens):
        return Mixing(args, dictionary, embed_tokens)

register_model_architecture("mixing", "mixing")(base_architecture)

@register_task("by_hand", dataclass=TranslationConfig)
class ByHand(TranslationTask):
    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        model.train()
        loss, size, log = criterion(model, sample)
        torch.autograd.grad(loss, model.decoder.output_projection.weight, retain_graph=True)
        optimizer.backward(2 * loss)
        return loss, size, log
"""


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        (("--criterion", "twice"), "criterion: left as stock (Twice has no fused form, but the compute_loss"),
        (("--arch", "mixing"), "which a GPU would replay from graphs, because Mixing overrides forward"),
        (("--task", "by_hand"), "which a GPU would replay from graphs, because ByHand overrides train_step"),
        (("--optimizer", "adafactor", "--lr", 1e-5), "optimizer: left as stock"),
        (("--optimizer", "nag", "--lr", 0.05, "--update-freq", 2), "optimizer: left as stock"),
    ],
    ids=["criterion", "model", "task", "adafactor", "nag"],
)
def test_a_users_own_parts_mix_with_fused_ones(flags, note, corpus, tmp_path):
    if "adafactor" in flags:  # it would scale the rounding noise in the gradient of the keys' bias up to a step
        flags += ("--adafactor-eps", "(1e-8, 1e-3)")
    log = said(compare_training(corpus, tmp_path, *flags, prelude=USERS_CODE))
    assert "model: fused (4 of 4 layers)" in log and note in log and "without CUDA graphs" not in log


def test_amp_follows_stocks_amp(corpus, tmp_path):
    flags = (*CALM_ADAM, "--amp", "--amp-init-scale", 4)
    in_stock = 'torch.cuda.amp.autocast = lambda enabled: torch.autocast("cpu", torch.float16, enabled=enabled)'
    stock_flags = (*FUSED, "--lsaccel-parts", "none", *flags)
    wanted = train(corpus, tmp_path / "stock", *stock_flags, prelude=AMP_ON_A_CPU + in_stock)
    found = train(corpus, tmp_path / "fused", *FUSED, *flags, prelude=AMP_ON_A_CPU)
    assert found.losses == pytest.approx(wanted.losses, abs=0.005)
    assert re.match(ALL_FUSED, said(found)) and "autocast torch.float16" in found.stdout


def test_the_fused_criterion_and_optimizer_train_an_lstm(corpus, tmp_path):
    sizes = ("--encoder-embed-dim", 12, "--decoder-embed-dim", 12, "--decoder-out-embed-dim", 12)
    log = said(compare_training(corpus, tmp_path, ours=LS_NAMES, arch="lstm", model=sizes))
    assert "model: left as stock (LSTMModel has none of stock's Transformer layers)\ncriterion: fused" in log


@pytest.fixture(scope="module")
def languages(corpus, tmp_path_factory):
    """The corpus, with its target side also under the names of a corpus of one language."""
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("languages") / "bin")
    shutil.copy(folder / "dict.tgt.txt", folder / "dict.txt")
    for path in corpus.glob("*.src-tgt.tgt.*"):
        shutil.copy(path, folder / path.name.replace(".src-tgt.tgt", ""))
    return folder


def test_multilingual_transformer_gets_fused_layers(corpus, tmp_path):
    flags = ("--task", "multilingual_translation", "--lang-pairs", "src-tgt,tgt-src", "--share-decoders")
    log = said(compare_training(corpus, tmp_path, *flags, arch="multilingual_transformer"))
    assert "model: fused (6 of 6 layers)" in log and "without CUDA graphs" not in log


def test_transformer_align_trains_its_attention(corpus, tmp_path):
    for split in ("train", "valid"):
        lines = (corpus.parent / f"{split}.src").read_text().splitlines()
        (tmp_path / f"{split}.align").write_text("".join(f"{len(line.split()) - 1}-0\n" for line in lines))
        for language in ("src", "tgt"):
            shutil.copy(corpus.parent / f"{split}.{language}", tmp_path)
    prefixes = ("--trainpref", tmp_path / "train", "--validpref", tmp_path / "valid", "--destdir", tmp_path / "bin")
    fairseq_runs.run("preprocess", "-s", "src", "-t", "tgt", "--align-suffix", "align", *prefixes)
    flags = ("--load-alignments", "--criterion", "label_smoothed_cross_entropy_with_alignment", "--alignment-lambda", 1)
    flags += ("--alignment-layer", 0, "--full-context-alignment")
    run = compare_training(tmp_path / "bin", tmp_path, *flags, arch="transformer_align")
    assert run.updates[0]["alignment_loss"] > 0
    assert "model: fused (4 of 4 layers)" in said(run) and "without CUDA graphs" not in said(run)


NO_DROPOUT = ("--attention-dropout", 0, "--relu-dropout", 0)
DENOISING = (
    "--task",
    "denoising",
    "--mask",
    0.3,
    "--mask-length",
    "span-poisson",
    "--replace-length",
    1,
    "--rotate",
    0,
)


@pytest.mark.parametrize(
    ("arch", "flags"),
    [
        ("bart_base", (*DENOISING, "--tokens-per-sample", 40, "--criterion", "cross_entropy", *NO_DROPOUT)),
        (
            "mbart_base",
            (
                "--task",
                "translation_from_pretrained_bart",
                "--langs",
                "src,tgt",
                "-s",
                "src",
                "-t",
                "tgt",
                *PRE_NORM,
                *NO_DROPOUT,
            ),
        ),
        (
            "transformer",
            (
                "--task",
                "translation_multi_simple_epoch",
                "--lang-pairs",
                "src-tgt,tgt-src",
                "--encoder-langtok",
                "src",
                "--decoder-langtok",
            ),
        ),
    ],
    ids=["denoising", "from_pretrained_bart", "multi_simple_epoch"],
)
def test_the_ls_names_continue_stock_checkpoints_of_other_tasks(arch, flags, corpus, languages, tmp_path):
    data = corpus
    if "denoising" in flags:  # its noise comes from PyTorch's generator, which only a worker has to itself
        data, flags = languages, (*flags, "--num-workers", 1)
    train(data, tmp_path / "start", *flags, "--seed", 7, arch=arch)
    flags += ("--finetune-from-model", tmp_path / "start" / "checkpoint_last.pt")
    assert re.match(ALL_FUSED, said(compare_training(data, tmp_path, *flags, arch=arch, ls_arch=True)))


def test_sharded_folders_and_bleu_in_validation(corpus, tmp_path):
    other = shutil.copytree(corpus, tmp_path / "other")
    for path in corpus.glob("test.*"):
        shutil.copy(path, other / path.name.replace("test", "train"))
    flags = ("--eval-bleu", "--eval-bleu-args", '{"beam": 2, "max_len_b": 8}', "--max-update", 9)
    run = compare_training(f"{corpus}:{other}", tmp_path, *flags)
    assert len(run.records("valid")) == 3 and "valid_bleu" in run.records("valid")[0]
    assert re.match(ALL_FUSED, said(run))


def test_data_of_another_dictionary_and_long_sentences_get_clear_errors(corpus, tmp_path):
    wrong = shutil.copytree(corpus, tmp_path / "wrong")
    for path in wrong.glob("dict.*"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:30]))
    for parts in ("model,criterion,optimizer", "model"):
        run = train(wrong, tmp_path / "run", *FUSED, "--lsaccel-parts", parts, check=False)
        assert re.search(r"source token id \d+ is outside the vocabulary of 34", run.stderr) and run.returncode
    run = train(corpus, tmp_path / "run", *FUSED, "--max-source-positions", 5, check=False)
    assert "--skip-invalid-size-inputs-valid-test" in run.stderr and run.returncode


@pytest.fixture(scope="module")
def checkpoints(corpus, tmp_path_factory):
    """A post-norm model saved by stock, and a pre-norm one saved by lsaccel under stock's names."""
    folder, flags = tmp_path_factory.mktemp("trained"), ("--max-update", 40, "--lr", 0.01, "--disable-validation")
    train(corpus, folder / "post", *flags)
    train(corpus, folder / "pre", *FUSED, *flags, *PRE_NORM, "--left-pad-source")
    return [folder / name / "checkpoint_last.pt" for name in ("post", "pre")]


def assert_same_output(found, wanted, kinds="HPA"):
    lines = [re.findall(rf"^[{kinds}]-\d+\t.*$", run.stdout, re.MULTILINE) for run in (found, wanted)]
    assert len(lines[0]) == len(lines[1]) > 0
    number = r"-?\d+\.\d+(?:e-\d+)?"
    for line, expected in zip(*lines, strict=True):
        assert re.sub(number, "", line) == re.sub(number, "", expected)
        values, expected_values = ([float(each) for each in re.findall(number, text)] for text in (line, expected))
        assert values == pytest.approx(expected_values, abs=2e-4)


@pytest.mark.parametrize(
    ("models", "flags"),
    [
        ([0], "--beam 5 --nbest 3 --print-alignment soft"),
        ([1], "--beam 3 --print-alignment hard --prefix-size 2 --no-repeat-ngram-size 2"),
        ([1], "--sampling --sampling-topk 1 --beam 2 --nbest 2 --temperature 1.5"),
        ([0, 1], "--beam 4 --diverse-beam-groups 2 --print-alignment hard"),
        ([0, 1], "--score-reference --print-alignment hard"),
    ],
    ids=["beam", "prefix", "sampling", "ensemble", "reference"],
)
def test_generation_is_stocks(models, flags, corpus, checkpoints):
    path = ":".join(str(checkpoints[index]) for index in models)
    found = generate(corpus, path, *FUSED_MODEL, *flags.split())
    assert_same_output(found, generate(corpus, path, *flags.split()))
    assert said(found).count("model: fused") == len(models) and "stock" not in said(found)


def test_scores_do_not_depend_on_the_batch_size_and_a_cpu_keeps_stocks_layers(corpus, checkpoints):
    alone = generate(corpus, checkpoints[1], *FUSED_MODEL, "--batch-size", 1).hypotheses
    together = generate(corpus, checkpoints[1], *FUSED)
    assert said(together).startswith("model: left as stock (on a CPU")
    assert alone == {key: (pytest.approx(score, abs=1e-4), text) for key, (score, text) in together.hypotheses.items()}


def test_interactive_replaces_unknown_words_as_stock_does(corpus, checkpoints):
    flags = (corpus, "--path", checkpoints[0], "--replace-unk", "--print-alignment")
    flags += ("--unkpen", -30, "--max-len-b", 6)
    found, wanted = (
        fairseq_runs.run("interactive", *flags, *more, stdin="s1 new s3\ns7\n") for more in (FUSED_MODEL, ())
    )
    assert_same_output(found, wanted)
    assert set(found.hypotheses[1][1].split()) == {"s7"}


def test_a_twins_checkpoint_validates_as_in_training(corpus, tmp_path):
    run = train(corpus, tmp_path, *FUSED, *LS_NAMES, arch="ls_transformer")
    checked = validate(corpus, tmp_path / "checkpoint_last.pt", *FUSED)
    assert checked.records("valid")[-1]["valid_loss"] == run.records("valid")[-1]["valid_loss"]


@pytest.fixture(scope="module")
def wide_stock_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    data = make_corpus(folder, pairs=400, longest=40)
    flags = (*CALM_ADAM, *PRE_NORM, "--encoder-embed-dim", 128, "--decoder-embed-dim", 128, "--label-smoothing", 0.1)
    flags += (
        "--share-all-embeddings",
        "--max-update",
        12,
        "--max-tokens",
        1000,
        "--lr",
        0.001,
        "--activation-fn",
        "gelu",
    )
    return data, flags, folder / "stock", train(data, folder / "stock", *flags)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("", None),
        ("--fp16 --fp16-init-scale 4", 0.01),
        ("--bf16", 0.05),
        ("--amp --amp-init-scale 4", 0.01),
        ("--memory-efficient-fp16 --fp16-init-scale 4", 0.03),
    ],
    ids=["fp32", "fp16", "bf16", "amp", "memory-efficient"],
)
def test_training_on_a_gpu_follows_stock(precision, tolerance, wide_stock_run, tmp_path):
    data, flags, folder, stock = wide_stock_run
    run = train(data, tmp_path, *FUSED, *flags, *LS_NAMES, *precision.split(), arch="ls_transformer", gpu=True)
    assert "running fused CUDA kernels on" in said(run)
    assert "path: model and loss run as one step, replayed from CUDA graphs" in said(run)
    if tolerance is not None:
        assert run.losses == pytest.approx(stock.losses, abs=tolerance)
        return
    assert_same_run(run, stock, tmp_path, folder)
    found = generate(data, tmp_path / "checkpoint_last.pt", *FUSED, "--print-alignment", gpu=True)
    assert "model: fused" in said(found)
    assert_same_output(found, generate(data, folder / "checkpoint_last.pt", "--print-alignment"), "HA")
    assert load_checkpoint(tmp_path / "checkpoint_last.pt")["cfg"]["model"].arch == "ls_transformer"
