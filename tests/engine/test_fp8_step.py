"""The whole step with FP8 products: near the exact gradients, repeatable, and whole through jumps in range."""

import copy

import pytest
import torch

from lsaccel.blocks.sublayer import Context
from lsaccel.cuda.kernel import Device
from lsaccel.engine import backend as backends
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.params.flat import flatten
from lsaccel.engine.params.weights import constants
from lsaccel.engine.run import fp8, passes
from lsaccel.engine.run import loss as head
from lsaccel.errors import UserError
from lsaccel.ops.contract import Out
from tests.support.attention_cases import sentence_spans
from tests.support.backends import assert_close, relative_error
from tests.support.plain_model import PAD, PlainModel, gradients, sentences

SIZE = {"width": 32, "heads": 2, "vocabulary": 80, "activation": "gelu"}
# E5M2 rounds by 5% on average and E4M3 by 3%, and a gradient passes through some twenty such roundings.
TOLERANCE = 0.25


@pytest.fixture(autouse=True)
def attention_writes_fp8(monkeypatch):
    """The CPU path makes the choices of a card. Heads of 8 still take the kernel that writes only 16 bits."""
    monkeypatch.setattr(backends.backend_for(torch.empty(0)), "device", card := Device(89, 2, 99 << 10))
    monkeypatch.setattr(backends, "CPU", card)


def batch_of(count, vocabulary=80, seed=0):
    return sentences([3 + 5 * (n % 4) for n in range(count)], [2 + 3 * (n % 5) for n in range(count)], vocabulary, seed)


def backward(step, batch, loss_scale=1.0, in_fp8=True):
    with fp8.enabled(in_fp8):
        loss, _ = step(pack_batch(*batch, PAD), seed=1)
    (loss * loss_scale).backward()
    return loss.item()


def exact_gradients(model, *batches):
    plain = copy.deepcopy(model).cpu().double()
    plain.zero_grad()
    sum(plain(*batch) for batch in batches).backward()
    return gradients(plain)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"activation": "relu", "pre_norm": False, "tied": False},
        {"pre_norm": False, "final_norm": False, "recompute": True},
        {"vocabulary": 88, "heads": 4},  # the vocabulary is a multiple of 8, but not of 16
        {"vocabulary": 131, "encoder": False, "recompute": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_accumulated_gradients_are_near_the_exact_ones(shape, dtype, graph_device, fp8_products):
    model = PlainModel(**SIZE | shape).to(graph_device, dtype)
    batches = [batch_of(count, model.projection.out_features, count) for count in (9, 20)]
    batches = batches if model.encoder else [(None, *batch[1:]) for batch in batches]
    expected, step = exact_gradients(model, *batches), model.step()
    for batch in batches:
        backward(step, batch)
    assert 0.02 < relative_error(gradients(model), expected) < TOLERANCE
    vocabulary = model.projection.out_features
    assert (vocabulary if vocabulary % 16 == 0 else vocabulary // 64 * 64) in {columns for _, columns in fp8_products}


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("in_fp8", [(96, 32), (32, 32), (64, 32)], ids=["qkv", "square", "expand"])
def test_a_product_in_fp8_between_others_in_16_bits(monkeypatch, pre_norm, in_fp8, graph_device, fp8_products):
    """The product for the source's keys and values is in FP8 as well."""
    monkeypatch.setattr(fp8, "least_rows", lambda *sizes: 1 if sizes[:2] in (in_fp8, (128, 32)) else fp8.NEVER)
    model = PlainModel(**SIZE, pre_norm=pre_norm, final_norm=pre_norm).to(graph_device, torch.float16)
    backward(model.step(), batch_of(9))
    assert {in_fp8, (128, 32)} <= set(fp8_products)
    assert 0.005 < relative_error(gradients(model), exact_gradients(model, batch_of(9))) < TOLERANCE


@pytest.mark.parametrize(("pre_norm", "final_norm"), [(True, True), (False, True), (False, False)])
def test_few_matrices_are_cast_from_16_bits(monkeypatch, pre_norm, final_norm, fp8_products):
    """Only each side's embeddings are, under post-norm."""
    widths, run = [], ReferenceBackend.run

    def note(backend, call):
        if call.kernel.file == "fp8/plain.cu" and isinstance(call.args[1], Out):
            widths.append(call.args[0].shape[1])
        return run(backend, call)

    monkeypatch.setattr(ReferenceBackend, "run", note)
    backward(PlainModel(**SIZE, pre_norm=pre_norm, final_norm=final_norm).half().step(), batch_of(9))
    assert widths == ([] if pre_norm else [32, 32])


@pytest.mark.parametrize("jump", [1, 2**12])
def test_attention_writes_the_sources_gradient_as_a_cast_would(monkeypatch, jump, graph_device, fp8_products):
    """With `jump`, one layer's values get a far larger gradient than those of the layer after it."""
    results = []
    for parts in (passes.kv_gradient_parts, lambda *args: 0):
        monkeypatch.setattr(passes, "kv_gradient_parts", parts)
        model = PlainModel(**SIZE).to(graph_device, torch.bfloat16)
        step, crosses = model.step(), [layer.cross for layer in model.decoder.layers]
        with torch.no_grad():
            crosses[0].v.weight /= jump
            crosses[0].v.bias /= jump
            crosses[0].out.weight *= jump
        flatten(model).gradients.fill_(torch.nan)
        for count in (20, 9):
            backward(step, batch_of(count))
        results.append([each.grad for cross in crosses for each in cross.v.parameters()])
    assert_close(*results)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_layer_drop_gives_the_gradients_of_the_layers_that_are_kept(pre_norm, graph_device, fp8_products):
    model = PlainModel(**SIZE, pre_norm=pre_norm, final_norm=pre_norm).to(graph_device, torch.float16)
    kept, plain = ((True, False), (False, True)), copy.deepcopy(model).cpu().double()
    plain(*batch_of(9), kept).backward()
    with fp8.enabled():
        model.step()(pack_batch(*batch_of(9), PAD), kept)[0].backward()
    assert 0.02 < relative_error(gradients(model), gradients(plain)) < TOLERANCE


def test_a_tap_after_a_deferred_norm_has_its_output(fp8_products):
    model, backend = PlainModel(**SIZE, pre_norm=False, encoder=False).half(), ReferenceBackend()
    stack, results = model.describe_stack(model.decoder, constants(torch.float16)), []
    for each in (stack, stack._replace(layers=fp8.with_fp8(stack.layers, 12))):
        context = Context(sentence_spans([5, 7]), taps=dict.fromkeys([(0, 0), (0, 1), (1, 1)]))
        x = torch.randn(12, 32, generator=torch.Generator().manual_seed(0)).half()
        each.forward(backend, x, context)
        results.append(torch.stack(list(context.taps.values())))
    assert 0.01 < relative_error(*results) < 0.1


def test_logits_in_slices_give_the_gradients_of_whole_ones(monkeypatch, graph_device, fp8_products):
    monkeypatch.setattr(passes, "casts_whole", lambda *args: False)  # so that both round the features alike
    results = []
    for most in (head.MOST_KEPT_LOGITS, 2 * 24 * 80):
        monkeypatch.setattr(head, "MOST_KEPT_LOGITS", most)
        monkeypatch.setattr(head, "KEPT_LOGITS_PER_WEIGHT", 0)
        model = PlainModel(**SIZE, depth=1).to(graph_device, torch.float16)
        backward(model.step(), batch_of(9))
        results.append(model.projection.weight.grad)
    assert (24, 80) in fp8_products
    assert relative_error(*results) < 0.02


def test_a_gradient_in_quarters_is_that_in_halves(monkeypatch, graph_device, fp8_products):
    results = []
    for most in (head._MOST_HALVED_LOGITS, 0):
        monkeypatch.setattr(head, "_MOST_HALVED_LOGITS", most)
        model = PlainModel(**SIZE | {"vocabulary": 176}, depth=1, tied=False).to(graph_device, torch.float16)
        backward(model.step(), batch_of(9, 176))
        results.append(model.projection.weight.grad)
    assert {(96, 32), (80, 32), (48, 32)} <= set(fp8_products)
    assert relative_error(*results) < 2**-10


@pytest.mark.parametrize(("activation", "pre_norm"), [("relu", True), ("gelu", True), ("relu", False)])
def test_bits_depend_on_the_batch_alone(activation, pre_norm, graph_device, fp8_products):
    """Not on graphs, on recomputation, on what ran before, or on a reduction between the layers."""
    results, ends = [], []
    for graphs, recompute, earlier in ((False, False, 0), (True, False, 2), (True, True, 0)):
        model = PlainModel(**SIZE | {"activation": activation}, dropout=0.1, recompute=recompute, pre_norm=pre_norm)
        step = model.to(graph_device, torch.float16).step(graphs=graphs)
        step.on_gradients_ready = ends.append if recompute else None
        for seed in range(earlier):
            backward(step, batch_of(12, seed=seed + 1), loss_scale=64.0, in_fp8=seed > 0)
            model.zero_grad()
        flatten(model).gradients.fill_(torch.nan)
        results.append((backward(step, batch_of(12)), gradients(model)))
    assert all(loss == results[0][0] and torch.equal(each, results[0][1]) for loss, each in results)
    assert len(ends) == 6 and ends == sorted(ends)


@pytest.mark.parametrize("jump", ["loss scale up", "loss scale down", "one token", "one unit", "one bias"])
def test_a_replay_follows_a_sudden_jump_in_range(jump, graph_device, fp8_products):
    model = PlainModel(**SIZE | {"activation": "relu"}, tied=False).to(graph_device, torch.bfloat16)
    step, batch, layer = model.step(), batch_of(12), model.decoder.layers[1]
    backward(step, batch)
    model.zero_grad()
    loss_scale = {"loss scale up": 2.0**40, "loss scale down": 2.0**-40}.get(jump, 1.0)
    with torch.no_grad():
        if jump == "one token":
            model.decoder.table.weight[batch[1][3, 1]] *= 2.0**12
        elif jump == "one unit":  # ReLU lets the model's function stay the same
            layer.expand.weight[5] *= 512
            layer.expand.bias[5] *= 512
            layer.contract.weight[:, 5] /= 512
        elif jump == "one bias":
            layer.expand.bias[3] = 1000
    backward(step, batch, loss_scale)
    assert step.replays == 2
    assert relative_error(gradients(model) / loss_scale, exact_gradients(model, batch)) < TOLERANCE


def test_an_overflow_shows_in_the_gradients_and_leaves_no_trace(graph_device, fp8_products):
    model = PlainModel(**SIZE).to(graph_device, torch.float16)
    step, results = model.step(), []
    for loss_scale in (1.0, 2.0**20, 1.0):
        model.zero_grad()
        backward(step, batch_of(12), loss_scale)
        results.append(gradients(model))
    assert not results[1].isfinite().all()
    assert torch.equal(results[0], results[2])


def test_small_products_and_passes_without_gradients_stay_in_16_bits(graph_device, request):
    model = PlainModel(**SIZE).to(graph_device, torch.float16)
    step, results = model.step(), []
    for in_fp8 in (False, True):
        model.zero_grad()
        results.append((backward(step, batch_of(12), in_fp8=in_fp8), gradients(model)))
    assert torch.equal(results[0][1], results[1][1])
    products = request.getfixturevalue("fp8_products")
    with torch.no_grad(), fp8.enabled() as usage:
        assert step(pack_batch(*batch_of(12), PAD))[0].item() == results[0][0]
    assert not products and not usage.passes


@pytest.mark.parametrize("lengths", [([40], [40]), ([40], [9]), ([9], [40]), ([9], [9])], ids=str)
def test_the_product_after_a_side_waits_for_that_sides_layers(monkeypatch, lengths, graph_device, fp8_products):
    monkeypatch.setattr(fp8, "least_rows", lambda outputs, *others: 1 if outputs in (80, 128) else 64)
    model, batch = PlainModel(**SIZE).to(graph_device, torch.float16), sentences(*lengths, 80)
    backward(model.step(graphs=False), batch)
    widths = {columns for _, columns in fp8_products}
    assert [128 in widths, 80 in widths] == [each == [40] for each in lengths]
    assert relative_error(gradients(model), exact_gradients(model, batch)) < TOLERANCE


def test_a_replay_makes_no_choice_of_products_again(monkeypatch, graph_device, fp8_products):
    step = PlainModel(**SIZE).to(graph_device, torch.float16).step(graphs=True)
    for _ in range(2):  # the second adds to the gradients, with graphs of its own
        backward(step, batch_of(9))
    asked, least_rows = [], fp8.least_rows
    monkeypatch.setattr(fp8, "least_rows", lambda *sizes: asked.append(sizes) or least_rows(*sizes))
    backward(step, batch_of(9))
    assert step.replays == 3 and not asked


def test_the_choice_of_products_follows_their_size():
    assert 1024 < fp8.least_rows(4096, 1024) == fp8.least_rows(1024, 4096) < 4000
    assert fp8.least_rows(32768, 1024) <= fp8.least_rows(4096, 1024) < fp8.least_rows(1024, 1024)
    assert fp8.least_rows(2048, 512, fused=True) == 4 * fp8.least_rows(4096, 1024, fused=True) == 6144
    assert fp8.least_rows(256, 256) == fp8.least_rows(4104, 4096) == fp8.NEVER


def test_fp32_and_older_cards_are_refused_by_name(monkeypatch):
    with pytest.raises(UserError, match=r"fp16 or bf16, but this one computes in torch\.float32"):
        backward(PlainModel(**SIZE).step(), batch_of(2))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(UserError, match=r"8\.9 or later.* NVIDIA A100 has 8\.0"):
        fp8.check_support(torch.device("cuda"), torch.float16)
