"""Tiny stock models and their fused copies, built in the test's own process."""

import argparse
import copy
import re
import types

import pytest
import torch
from fairseq import models
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import Dictionary, data_utils

from lsaccel.fairseq_ext.criterion import LSLabelSmoothedCrossEntropyCriterion
from lsaccel.fairseq_ext.model.convert import fuse_model
from lsaccel_startup.fairseq_repairs import WEIGHT_COPIES, strip_weight_copies
from tests.support.fairseq_runs import load_checkpoint, train

PAD, EOS, VOCABULARY = 1, 2, 37
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {
    **dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_embed_dim", "decoder_embed_dim"), 20),
    **dict.fromkeys(("encoder_ffn_embed_dim", "decoder_ffn_embed_dim"), 27),
    **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0),
}
PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}


def make_task():
    dictionary = Dictionary()
    while len(dictionary) < VOCABULARY:
        dictionary.add_symbol(f"w{len(dictionary)}")
    return types.SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)


def build(arch="transformer", **settings):
    """A stock model whose biases and norms are not at their neutral starting values."""
    torch.manual_seed(0)
    args = argparse.Namespace(**{**SIZES, **settings})
    models.ARCH_CONFIG_REGISTRY[arch](args)
    model = strip_weight_copies(models.ARCH_MODEL_REGISTRY[arch].build_model(args, make_task()))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def pair(arch="transformer", device="cpu", **settings):
    return build(arch, **settings).to(device), fuse_model(build(arch, **settings)).to(device)


def fused_copy(stock):
    return fuse_model(copy.deepcopy(stock))


def criteria(**settings):
    settings = {"sentence_avg": False, "label_smoothing": 0.1, **settings}
    kinds = (LabelSmoothedCrossEntropyCriterion, LSLabelSmoothedCrossEntropyCriterion)
    return [kind(make_task(), **settings) for kind in kinds]


def make_sample(sources=(7, 3, 1, 5), targets=(4, 9, 2, 1), left=(True, False), seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)

    def sentences(lengths):
        words = [torch.randint(4, VOCABULARY, (length - 1,), generator=generator) for length in lengths]
        return [torch.cat([sentence, torch.tensor([EOS])]) for sentence in words]

    def padded(rows, on_left, shifted=False):
        return data_utils.collate_tokens(rows, PAD, EOS, on_left, shifted).to(device)

    source, target = sentences(sources), sentences(targets)
    return {
        "net_input": {
            "src_tokens": padded(source, left[0]),
            "src_lengths": torch.tensor(sources, device=device),
            "prev_output_tokens": padded(target, left[1], shifted=True),
        },
        "target": padded(target, left[1]),
        "ntokens": sum(targets),
    }


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_same_gradients(fused, stock, tolerance=1e-4):
    expected = dict(stock.named_parameters())
    assert [name for name, _ in fused.named_parameters()] == list(expected)
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    floor = 1e-2 * max(float(p.grad.double().norm()) for p in expected.values() if p.grad is not None)
    for name, parameter in fused.named_parameters():
        wanted = expected[name].grad
        assert (parameter.grad is None) == (wanted is None), name
        if wanted is not None:
            difference = (parameter.grad.double() - wanted.double()).norm()
            assert difference <= tolerance * max(float(wanted.double().norm()), floor), name


def assert_same_update(stock, fused, sample, whole, tolerance=1e-4, **settings):
    """Compares the loss, its log and every gradient. `whole` is whether model and loss must run as one step."""
    results = []
    for model, criterion in zip((stock, fused), criteria(**settings), strict=True):
        model.zero_grad()
        torch.manual_seed(3)
        loss, size, log = criterion(model, sample)
        loss.backward()
        results.append({"size": size, **{key: float(value) for key, value in log.items()}})
    assert (criterion.training_step(fused) is not None) == whole
    assert results[1] == pytest.approx(results[0], rel=tolerance / 10)
    assert_same_gradients(fused, stock, tolerance)


@pytest.fixture
def stock_layer_calls(monkeypatch):
    """The attention modules whose own forward has run, which no fused layer's does."""
    from fairseq.modules import MultiheadAttention

    called = set()

    def recording(module, *args, **kwargs):
        called.add(module)
        return torch.nn.Module._call_impl(module, *args, **kwargs)

    # A hook or a patch of `forward` or `__call__` would itself leave the layers to stock.
    monkeypatch.setattr(MultiheadAttention, "_call_impl", recording)
    return lambda model: [name for name, module in model.named_modules() if module in called]


FUSED = ("--user-dir", "lsaccel")
FUSED_MODEL = (*FUSED, "--lsaccel-parts", "model")
# With its default epsilon, Adam turns the rounding noise in a gradient that should be zero into whole steps.
CALM_ADAM = ("--adam-eps", 1e-4)


def said(run):
    """What lsaccel wrote to the log."""
    return "\n".join(re.findall(r"(?:\| lsaccel \| |\[lsaccel\]\[INFO\] - )(.*)", run.output))


def assert_same_run(found, wanted, found_folder, wanted_folder, tolerance=2e-5):
    """Stock's log to the printed digits, give or take a rounding of the last, and stock's weights to rounding."""
    for tag in ("train_inner", "valid"):
        records = [run.records(tag) for run in (found, wanted)]
        assert len(records[0]) == len(records[1]) > 0
        for record, expected in zip(*records, strict=True):
            assert [key for key in record if "gb_free" not in key] == list(expected)  # stock ran on a CPU
            for key, value in expected.items():
                if not key.endswith(("wps", "ups", "wall")):
                    assert record[key] == pytest.approx(value, abs=0.0101 if "ppl" in key else 0.00101, rel=2e-5), key
    weights, expected = (load_checkpoint(f / "checkpoint_last.pt")["model"] for f in (found_folder, wanted_folder))
    expected = {name: value for name, value in expected.items() if name.rpartition(".")[2] not in WEIGHT_COPIES}
    assert [name for name in weights if name.rpartition(".")[2] not in WEIGHT_COPIES] == list(expected)
    for name, value in expected.items():
        if not name.endswith("_float_tensor"):  # uninitialised in stock
            torch.testing.assert_close(
                weights[name], value, atol=tolerance, rtol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
            )


def compare_training(data, folder, *flags, ours=(), arch="transformer", ls_arch=False, **options):
    """Trains with stock and with lsaccel, which adds the flags `ours`. Returns the second run."""
    flags = (*(() if "--optimizer" in flags else CALM_ADAM), *flags)
    wanted = train(data, folder / "stock", *flags, arch=arch, **options)
    found = train(data, folder / "fused", *FUSED, *flags, *ours, arch=f"ls_{arch}" if ls_arch else arch, **options)
    assert_same_run(found, wanted, folder / "fused", folder / "stock")
    return found
