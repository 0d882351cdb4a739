"""Ordinary PyTorch code works with the fused modules, or is refused by name."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import lsaccel.nn
from lsaccel.optim import FusedAdam
from tests.nn.test_modules import ROUNDING, WIDTH, backward, outputs, pair
from tests.support.alterations import change_class, patch
from tests.support.backends import assert_close, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("route", ["backward", "grad", "inputs"])
@pytest.mark.parametrize("kind", ["layer", "layer_norm", "softmax", "attention"])
def test_a_second_derivative_is_an_error_by_every_route(device, kind, route):
    functional, layer = lsaccel.nn.functional, pair(device)[1].encoder.layers[0]
    fused = {
        "layer": layer,
        "layer_norm": lambda x: functional.layer_norm(x, WIDTH),
        "softmax": functional.softmax,
        "attention": lambda x: functional.attention(x.view(1, 2, 3, 1, WIDTH)),
    }[kind]
    x = torch.randn(2, 3, WIDTH, device=device, requires_grad=True)
    # The head is a constant, so the gradient that reaches the fused code needs none itself.
    (gradient,) = torch.autograd.grad(fused(x).sum() + x.square().sum(), x, create_graph=True)
    penalty = gradient.square().sum()
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        if route == "grad":
            torch.autograd.grad(penalty, x)
        else:
            penalty.backward(inputs=[x] if route == "inputs" else None)


def test_the_loss_has_torchs_second_derivative(device):
    x, targets = torch.randn(5, 7, device=device, requires_grad=True), torch.tensor([0, 6, -100, 2, 2], device=device)

    def second_derivative(cross_entropy):
        (gradient,) = torch.autograd.grad(cross_entropy(x, targets, label_smoothing=0.1), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    own, stock = map(second_derivative, (lsaccel.nn.functional.cross_entropy, nn.functional.cross_entropy))
    assert relative_error(own, stock) < 1e-5


def test_a_step_between_forward_and_backward_is_torchs_error(device):
    _, fused = pair(device)
    optimizer = FusedAdam(fused.parameters())
    backward(outputs(fused))
    y = outputs(fused)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(y)


@pytest.mark.parametrize("method", ["_sa_block", "_mha_block", "_ff_block"])
def test_an_overridden_method_is_refused_by_name(method):
    x = torch.randn(4, 2, WIDTH)
    layer = type("Mine", (lsaccel.nn.TransformerDecoderLayer,), {method: lambda *args: x})(WIDTH, 2, 40)
    for module in (layer, lsaccel.nn.TransformerDecoder(layer, 2)):
        with pytest.raises(ValueError, match=f"never calls its {method}, which Mine overrides"):
            module(x, x)
    _, fused = pair("cpu")
    outputs(fused)
    setattr(fused.decoder.layers[1], method, print)
    with pytest.raises(ValueError, match=f"never calls its {method}"):
        outputs(fused)


@pytest.mark.parametrize(
    ("owner", "message"),
    [(nn.MultiheadAttention, "its self_attn"), (nn.TransformerEncoderLayer, "TransformerEncoderLayer.forward")],
)
def test_a_patch_of_a_class_that_a_layer_would_skip_is_refused_by_name(owner, message, monkeypatch):
    _, fused = pair("cpu")
    outputs(fused)
    patch(monkeypatch, owner, "forward")
    with pytest.raises(ValueError, match=f"never calls {message}"):
        outputs(pair("cpu")[1] if owner is nn.TransformerEncoderLayer else fused)


def test_a_patch_of_torchs_stack_runs(monkeypatch):
    patch(monkeypatch, nn.TransformerDecoder, "forward")
    stock, fused = pair("cpu")
    x = torch.randn(4, 2, WIDTH)
    assert relative_error(fused(x, x), stock(x, x)) < ROUNDING


def test_a_class_that_is_changed_in_mid_run_is_refused():
    _, fused = pair("cpu")
    outputs(fused)
    change_class(fused.encoder.layers[0].linear1)
    with pytest.raises(ValueError, match="its linear1"):
        outputs(fused)


def test_a_subclass_of_torchs_layer_runs_as_written_beside_fused_ones():
    class Mine(nn.TransformerDecoderLayer):
        def _ff_block(self, x):
            return 3 * super()._ff_block(x)

    stock, _ = pair("cpu")
    stock.decoder.layers[1].__class__ = Mine
    x = torch.randn(4, 2, WIDTH)
    assert relative_error(lsaccel.nn.convert(copy.deepcopy(stock))(x, x), stock(x, x)) < ROUNDING


def test_a_hook_added_in_mid_run_is_refused_until_it_is_removed():
    _, fused = pair("cpu")
    expected = outputs(fused)
    with fused.encoder.layers[0].norm2.register_forward_hook(print), pytest.raises(ValueError, match="its norm2"):
        outputs(fused)
    assert torch.equal(outputs(fused), expected)


@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_large_negative_number_hides_a_key(device, hidden):
    x, mask = torch.randn(4, 2, WIDTH, device=device), torch.full((4, 4), hidden, device=device).triu(1)
    stock, fused = (model(x, x, tgt_mask=mask, memory_key_padding_mask=mask[1:3]) for model in pair(device))
    assert relative_error(fused, stock) < ROUNDING


def test_a_mask_that_needs_a_gradient_is_refused():
    with pytest.raises(ValueError, match="src_mask needs a gradient"):
        pair("cpu")[1].encoder(torch.randn(4, 2, WIDTH), torch.zeros(4, 4, requires_grad=True))


@pytest.mark.parametrize("way", ["to_empty", "assign", "emptied"])
def test_sinusoids_survive_the_meta_device(device, way):
    ids = torch.tensor([[3, 1, 2]], device=device)
    with torch.device("meta"):
        empty = lsaccel.nn.Embedding(5, 8, positions="sinusoidal")
    expected = lsaccel.nn.Embedding(5, 8, positions="sinusoidal", device=device)
    if way != "assign":
        empty = (empty if way == "to_empty" else copy.deepcopy(expected)).to_empty(device=device)
    empty.load_state_dict(expected.state_dict(), assign=way == "assign")
    assert torch.equal(empty(ids), expected(ids))


def test_torch_compile_compiles_around_the_fused_code(device):
    compiled_calls, results = [], []

    def backend(graph, inputs):
        compiled_calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = lsaccel.nn.Embedding(9, WIDTH, positions="sinusoidal")
            self.transformer, self.loss = lsaccel.nn.Transformer(WIDTH, 2, 1, 1, 40), lsaccel.nn.CrossEntropyLoss()

        def forward(self, ids):
            x = lsaccel.nn.functional.dropout(self.words(ids).tanh())
            return self.loss(self.transformer(x, x, tgt_is_causal=True).sin().flatten(0, 1), ids.flatten())

    for wrap in (lambda function: function, lambda function: torch.compile(function, backend=backend)):
        torch.manual_seed(0)
        model = Model().to(device)
        optimizer = FusedAdam(model.parameters(), fused=True)
        forward, step = wrap(model), wrap(lambda optimizer=optimizer: optimizer.step())
        for length in (4, 5, 4):
            forward(torch.randint(9, (length, 2), device=device)).backward()
            step()
        results.append(list(model.parameters()))
    torch.compiler.reset()
    assert_close(*results, 0)
    assert {"tanh", "sin"} <= set(compiled_calls)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace_is_refused_by_name():
    with torch.no_grad(), pytest.raises(RuntimeError, match="torch.jit.trace cannot record lsaccel's Transformer"):
        torch.jit.trace(pair("cpu")[1].encoder, torch.randn(4, 2, WIDTH))


def test_convert_points_a_transformers_model_to_its_own_converter():
    base = type("PreTrainedModel", (nn.Module,), {"__module__": "transformers.modeling_utils"})
    with pytest.raises(ValueError, match="lsaccel.hf_ext.convert"):
        lsaccel.nn.convert(nn.Sequential(type("Mine", (base,), {})()))


def test_a_model_and_optimizer_pickled_by_the_first_release_train_on(device, tmp_path):
    """Release 867e250 saved the file after two steps on `ids`, with the losses that its next three steps gave."""
    saved = torch.load(Path(__file__).with_name("release_867e250.pt"), map_location=device, weights_only=False)
    (words, transformer, criterion), optimizer, ids = saved["model"], saved["optimizer"], saved["ids"]
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        features = transformer(words(ids), words(ids), tgt_is_causal=True, src_key_padding_mask=ids == 0)
        (loss := criterion(features.flatten(0, 1), ids.flatten())).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == pytest.approx(saved["losses"], rel=1e-4) and losses[2] < losses[0]
    assert all(entry["step"] == 5 for entry in optimizer.state.values())
    safetensors.torch.save_model(transformer, tmp_path / "model")
    assert safetensors.torch.load_file(tmp_path / "model").keys() == transformer.state_dict().keys()


def test_a_model_pickled_as_views_of_one_storage_is_saved_whole(tmp_path):
    """The first release left a model so. Plain modules lie on either side of the fused one."""
    model = nn.Sequential(nn.Linear(4, 8), lsaccel.nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 3))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    torch.save(model, tmp_path / "pickled")
    safetensors.torch.save_model(torch.load(tmp_path / "pickled", weights_only=False), tmp_path / "model")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model"), dict(model.state_dict()))
