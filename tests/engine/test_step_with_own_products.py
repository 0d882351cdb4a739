"""A whole step in which ReLU runs inside the products and small weights' gradients are batched, as on Hopper."""

import copy

import pytest
import torch

from lsaccel.cuda.kernel import Device
from lsaccel.engine.backend import TorchBackend, backend_for
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.params.flat import flatten
from lsaccel.engine.run import fp8
from lsaccel.ops.product import relu, weight_gradients
from tests.support.backends import relative_error
from tests.support.plain_model import PAD, PlainModel, gradients, sentences

BATCHES = [sentences([9, 30, 4][:count], [12, 3, 25][:count], 48, count) for count in (3, 2)]


@pytest.fixture
def launched(graph_device, monkeypatch):
    """The entries of the kernels that run. The products are taken at any size."""
    backends = backend_for(torch.empty(0, device=graph_device)), capturer_for(graph_device).backend
    for backend in backends if graph_device.type == "cpu" else ():
        monkeypatch.setattr(backend, "device", Device(90, 132, 227 << 10, tensor_maps=True))
    if not backends[0].device.tensor_maps:
        pytest.skip("needs an H100 or an H200")
    for module, name in ((relu, "_LEAST_BUSY"), (relu, "_LEAST_DEPTH"), (weight_gradients, "_LEAST_BUSY")):
        monkeypatch.setattr(module, name, 0)
    entries, run = [], TorchBackend.run
    monkeypatch.setattr(TorchBackend, "run", lambda self, call: entries.append(call.kernel.entry) or run(self, call))
    return entries


def accumulate(model, step, in_fp8=False):
    model.zero_grad()
    for batch in BATCHES:
        with fp8.enabled(in_fp8):
            step(pack_batch(*batch, PAD), seed=1)[0].backward()
    return gradients(model)


@pytest.mark.parametrize("shape", [{}, {"pre_norm": False, "recompute": True}], ids=str)
@pytest.mark.parametrize(("in_fp8", "tolerance"), [(False, 0.05), (True, 0.35)], ids=["16 bits", "FP8"])
def test_gradients_are_the_exact_ones_and_graphs_change_no_bit(
    shape, in_fp8, tolerance, graph_device, launched, fp8_products
):
    """A sum that rounds to the other side of zero changes its whole gradient, so ReLU needs more room than GELU."""
    model = PlainModel(width=256, heads=4, depth=1, vocabulary=48, **shape).to(graph_device, torch.float16)
    model.decoder.layers[0].cross.out.weight.requires_grad_(shape == {})
    exact = copy.deepcopy(model).cpu().double()
    sum(exact(*batch) for batch in BATCHES).backward()
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def results(step):
        model.zero_grad()
        for batch in BATCHES:
            with fp8.enabled(in_fp8):
                step(pack_batch(*batch, PAD), seed=1)[0].backward()
        return {name: model.get_parameter(name).grad.clone() for name in trainable if not name.endswith("k.bias")}

    plain, replayed = results(model.step(graphs=False)), results(model.step())
    for name, gradient in plain.items():
        assert relative_error(gradient, exact.get_parameter(name).grad) < tolerance, name
        assert torch.equal(gradient, replayed[name]), name
    own = {"fp8_" * in_fp8 + "product_with_relu", "fp8_" * in_fp8 + "product_with_relu_gradient"}
    assert own <= set(launched) and ("weight_gradients" in launched) != in_fp8
    assert ({"fp8_attention_forward", "fp8_attention_backward"} <= set(launched)) == in_fp8
    assert not any("activation" in entry for entry in launched)


def test_gradients_that_are_left_over_join_a_later_layers_and_are_made_before_ranks_hear_of_them(
    graph_device, launched, monkeypatch
):
    """As in Transformer-big's decoder, each layer has one full launch, and half of another."""
    for backend in (backend_for(torch.empty(0, device=graph_device)), capturer_for(graph_device).backend):
        monkeypatch.setattr(backend, "device", backend.device._replace(multiprocessors=8))
    monkeypatch.setattr(weight_gradients, "_LEAST_BUSY", 0.7)
    model = PlainModel(width=256, expansion=4, heads=4, depth=3, vocabulary=48, activation="gelu")
    exact, step, seen = copy.deepcopy(model).double(), model.to(graph_device, torch.float16).step(graphs=False), []
    exact(*BATCHES[0]).backward()
    flat = flatten(model)
    flat.gradients.fill_(torch.nan)
    step.on_gradients_ready = lambda end: seen.append(flat.gradients[:end].clone())
    step(pack_batch(*BATCHES[0], PAD), seed=1)[0].backward()
    assert launched.count("weight_gradients") == 3 + 3 + 1
    assert relative_error(gradients(model), gradients(exact)) < 0.01
    assert len(seen) == 8 and all(torch.equal(part, flat.gradients[: len(part)]) for part in seen)


def test_dropout_has_the_same_masks_inside_a_product(graph_device, launched, monkeypatch):
    model = PlainModel(width=256, heads=4, depth=1, vocabulary=48, dropout=0.3).to(graph_device, torch.float16)
    inside = accumulate(model, model.step())
    monkeypatch.setattr(relu, "_LEAST_BUSY", 2)
    assert relative_error(inside, accumulate(model, model.step())) < 0.05
    assert {"product_with_relu", "activation_forward"} <= set(launched)
