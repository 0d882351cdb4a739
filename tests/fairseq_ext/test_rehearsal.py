"""Before the first update, the fused path is compared with stock's."""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from fairseq.models.transformer_lm import TransformerLanguageModelConfig

from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.model.convert import fuse_model
from lsaccel.fairseq_ext.model.linear_attention import LinearAttention
from lsaccel.fairseq_ext.model.rehearsing import rehearse_model
from tests.fairseq_ext.models import DEVICES, FUSED, PRE_NORM, SIZES, build, said
from tests.fairseq_ext.trainer_runs import weights
from tests.support.fairseq_runs import train
from tests.support.planted_errors import LOGIC, plant_in_kernel, plant_in_logic, rehearsing  # noqa: F401

LM_SIZES = {"decoder_input_dim": 20, "decoder_output_dim": 20, "max_target_positions": 64}
ON = {"LSACCEL_NO_REHEARSAL": ""}
PLANTED_ON_THE_LAST_RANK = f"""
import os, pytest
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support.planted_errors import LOGIC, plant_in_logic
if os.environ["RANK"] == "1":
    plant_in_logic(pytest.MonkeyPatch(), *LOGIC[0])
"""


def with_own_forward(model):
    model.encoder.forward = model.decoder.forward = pytest.fail
    return model


def with_linear_attention(model):
    for layer in model.decoder.layers:
        layer.self_attn = LinearAttention(20, 2, bidirectional=False)
    return model


def with_rounded_positions(model):
    """As in fairseq's last commit, where the table is a buffer and so follows the model's type."""
    model.decoder.embed_positions.weights = model.decoder.embed_positions.weights.bfloat16()
    return model


MODELS = {
    "rounded positions": lambda: with_rounded_positions(build()),
    "post-norm": lambda: build(dropout=0.3, encoder_layerdrop=0.5, encoder_layers=4),
    "pre-norm": lambda: build(**PRE_NORM, share_all_embeddings=True, checkpoint_activations=True),
    "bart": lambda: build("bart_base", max_source_positions=30, max_target_positions=30),
    "language model": lambda: build("transformer_lm", **asdict(TransformerLanguageModelConfig()) | SIZES | LM_SIZES),
    "linear attention": lambda: with_linear_attention(build()),
    "layers alone": lambda: with_own_forward(build()),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_one_line_gives_the_difference(name, dtype, device, request, caplog):
    request.getfixturevalue("rehearsing")
    assert rehearse_model(fuse_model(MODELS[name]()).to(device, dtype), torch.device(device)) is None
    (line,) = request.getfixturevalue("rehearsing")()
    assert line.startswith("rehearsal: loss and gradients differ from fairseq's own by ")


@pytest.mark.parametrize(("name", "errors"), [("post-norm", LOGIC), ("layers alone", LOGIC[:-1])])
def test_an_error_of_one_percent_is_found_in_16_bit_weights(name, errors):
    for kind, half in errors:
        with pytest.MonkeyPatch.context() as monkeypatch:
            plant_in_logic(monkeypatch, kind, half)
            failure = rehearse_model(fuse_model(MODELS[name]()).bfloat16(), torch.device("cpu"))
        assert "in fp32, the gradient of " in str(failure) and "coder." in str(failure), (kind, half)


@pytest.mark.parametrize("device", DEVICES)
def test_a_faulty_16_bit_kernel_is_found(device, monkeypatch):
    plant_in_kernel(monkeypatch, "attention")
    assert ": in fp16, " in str(rehearse_model(fuse_model(build()).to(device).half(), torch.device(device)))


def test_it_changes_no_bit_of_a_run(corpus, tmp_path):
    flags = (*FUSED, "--dropout", 0.3, "--encoder-layerdrop", 0.3, "--bf16")
    rehearsed = train(corpus, tmp_path / "on", *flags, env=ON)
    plain = train(corpus, tmp_path / "off", *flags, env={"LSACCEL_NO_REHEARSAL": "1"})
    assert said(rehearsed).count("rehearsal: ") == 1 and "rehearsal: " not in said(plain)
    on, off = ({k: v for k, v in weights(tmp_path / name).items() if "_float" not in k} for name in ("on", "off"))
    torch.testing.assert_close(on, off, rtol=0, atol=0)


def test_a_disagreement_on_one_rank_leaves_every_rank_to_stock(corpus, tmp_path):
    run = train(corpus, tmp_path / "ours", *FUSED, ranks=2, env=ON, prelude=PLANTED_ON_THE_LAST_RANK)
    assert "because on rank 1, fused code failed its rehearsal" in said(run)
    assert "optimizer: left as stock (the rehearsal failed)" in said(run)
    assert run.losses == train(corpus, tmp_path / "stock", ranks=2).losses


def test_only_a_layer_that_the_user_calls_alone_is_warned_of(rehearsing, caplog):  # noqa: F811
    paths.outside_graphs.cache_clear()
    model = fuse_model(with_own_forward(build()))
    assert rehearse_model(model, torch.device("cpu")) is None and "without CUDA graphs" not in caplog.text
    model.encoder.layers[0](torch.randn(3, 2, 20), None)
    assert "it calls its layers itself" in caplog.text
