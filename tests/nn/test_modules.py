"""lsaccel.nn's modules against torch.nn's, from the same weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lsaccel.nn
from tests.support.backends import relative_error
from tests.support.fairseq_runs import run_python
from tests.support.plain_model import gradients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDTH = 64
ROUNDING = 2e-5
SOURCE_PADDING = torch.tensor([[0, 0, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 1, 1, 1]]).bool()
TARGET_PADDING = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0], [0, 1, 0, 0, 1]]).bool()


def pair(device, dropout=0.0, **options):
    stock = nn.Transformer(WIDTH, 2, 2, 2, 40, dropout, **options).to(device)
    for parameter in stock.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return stock, lsaccel.nn.convert(copy.deepcopy(stock))


def outputs(model, call=lambda model, *args, **masks: model(*args, **masks), device=None):
    """The outputs at real target positions, with junk in the padded inputs."""
    generator, device = torch.Generator().manual_seed(1), device or next(model.parameters()).device
    source, target = (torch.randn(3, length, WIDTH, generator=generator).to(device) for length in (7, 5))
    source_padding, target_padding = SOURCE_PADDING.to(device), TARGET_PADDING.to(device)
    if isinstance(model, lsaccel.nn.Transformer):
        source[source_padding], target[target_padding] = torch.nan, torch.nan
    swap = (lambda x: x) if model.batch_first else (lambda x: x.transpose(0, 1))
    y = call(
        model,
        swap(source),
        swap(target),
        tgt_mask=nn.Transformer.generate_square_subsequent_mask(5, device),
        src_key_padding_mask=source_padding,
        tgt_key_padding_mask=target_padding,
        memory_key_padding_mask=source_padding,
    )
    return swap(y)[~target_padding]


def backward(y):
    (y.float() * torch.linspace(-1, 1, y.numel(), device=y.device).sin().view_as(y)).sum().backward()
    return y.detach()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "batch_first": True, "activation": "gelu"},
        {"bias": False, "activation": nn.functional.silu, "layer_norm_eps": 1e-2},
    ],
    ids=["default", "pre-norm", "no-bias"],
)
def test_transformer_equals_torch(device, options):
    stock, fused = pair(device, **options)
    assert type(fused.decoder.layers[1]) is lsaccel.nn.TransformerDecoderLayer
    assert relative_error(backward(outputs(fused)), backward(outputs(stock))) < ROUNDING
    assert relative_error(gradients(fused), gradients(stock)) < ROUNDING


def test_constructors_give_torchs_state():
    models = []
    for library in (nn, lsaccel.nn):
        torch.manual_seed(3)
        models.append(library.Transformer(WIDTH, 2, 1, 1, 40))
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    assert type(pickle.loads(pickle.dumps(models[1])).encoder) is lsaccel.nn.TransformerEncoder


def test_lone_layers_take_unbatched_inputs_and_pass_gradients_back(device):
    results = []
    for model in pair(device, activation=nn.GELU("tanh")):
        torch.manual_seed(2)
        source, target = (torch.randn(length, WIDTH, device=device, requires_grad=True) for length in (4, 6))
        y = backward(model.decoder.layers[0](target, model.encoder.layers[0](source)))
        results.append(torch.cat([y, source.grad, target.grad]))
    assert relative_error(results[1], results[0]) < ROUNDING


def test_hooks_on_layers_run(device):
    stock, fused = pair(device)
    for model in (stock, fused):
        for stack in (model.encoder, model.decoder):
            stack.layers[0].register_forward_hook(lambda module, args, y: 2 * y)
    assert relative_error(outputs(fused), outputs(stock)) < ROUNDING


def test_fused_layers_work_in_torchs_own_stack_in_inference(device):
    stock, _ = pair(device, batch_first=True)
    mixed = copy.deepcopy(stock.encoder).eval()
    lsaccel.nn.convert(mixed.layers)
    x, padding = torch.randn(2, 5, WIDTH, device=device), TARGET_PADDING[:2].to(device)
    with torch.no_grad():
        found, expected = (model(x, src_key_padding_mask=padding)[~padding] for model in (mixed, stock.encoder))
    assert relative_error(found, expected) < ROUNDING


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_masks(device, reentrant):
    def checkpointed(model, source, target, **masks):
        return checkpoint(lambda *x: model(*x, **masks), source.requires_grad_(), target, use_reentrant=reentrant)

    _, plain = pair(device, dropout=0.3)
    launched = lsaccel.nn.convert(copy.deepcopy(plain), graphs=False)
    saving, launched_saving = copy.deepcopy(plain), copy.deepcopy(launched)
    for model, *calls in ([plain], [launched], [saving, checkpointed], [launched_saving, checkpointed]):
        torch.manual_seed(7)
        backward(outputs(model, *calls))
    # Graphs round the number of rows up, so their products may add in another order.
    assert relative_error(gradients(saving), gradients(plain)) < ROUNDING
    assert torch.equal(gradients(launched_saving), gradients(launched))


def test_dropout_follows_the_seed_and_the_mode(device):
    stock, fused = pair(device, dropout=0.3)
    runs = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        runs.append(outputs(fused))
    assert torch.equal(runs[0], runs[2]) and not torch.equal(runs[0], runs[1])
    assert relative_error(outputs(fused.eval()), outputs(stock.eval())) < ROUNDING


def test_autocast_computes_in_16_bits_and_keeps_fp32_gradients(device):
    stock, fused = pair(device, activation="gelu")
    with torch.autocast(device.type, torch.bfloat16):
        y = outputs(fused)
    assert y.dtype == torch.bfloat16
    assert relative_error(backward(y), backward(outputs(stock))) < 2e-2
    assert {parameter.grad.dtype for parameter in fused.parameters()} == {torch.float32}
    assert relative_error(gradients(fused), gradients(stock)) < 4e-2


def test_a_retained_graph_gives_the_same_gradients_again(graph_device):
    _, fused = pair(graph_device, dropout=0.3)
    loss = outputs(fused).exp().sum()
    first = torch.autograd.grad(loss, list(fused.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(fused.parameters())), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"src_mask": torch.eye(4).bool()}, "src_mask must be the causal mask"),
        ({"tgt_mask": torch.eye(4).bool(), "tgt_is_causal": True}, "tgt_mask must be the causal mask"),
        ({"tgt_mask": torch.ones(4, 4).triu(1) * -10}, "tgt_mask may hold only 0 and -inf"),
        ({"tgt_mask": torch.zeros(3, 3)}, "tgt_mask must end in the shape"),
        ({"memory_mask": torch.eye(4).bool()}, "memory_mask is not supported"),
        ({"memory_is_causal": True}, "memory_is_causal is not supported"),
        ({"src_key_padding_mask": torch.zeros(4, 2).bool()}, "padding mask must be bool of shape"),
    ],
)
def test_masks_that_the_kernels_cannot_express_are_refused(masks, message):
    x = torch.randn(4, 2, WIDTH)
    with pytest.raises(ValueError, match=message):
        pair("cpu")[1](x, x, **masks)


def test_convert_refuses_what_it_would_not_run_and_changes_nothing():
    stock, fused = pair("cpu")
    stock.decoder.layers[1].activation = torch.sigmoid
    with pytest.raises(ValueError, match="cannot convert decoder.layers.1: activation must be"):
        lsaccel.nn.convert(stock)
    assert type(stock.encoder.layers[0]) is nn.TransformerEncoderLayer
    with pytest.raises(ValueError, match="has no torch.nn.TransformerEncoderLayer"):
        lsaccel.nn.convert(nn.Linear(2, 2))
    fused.encoder.layers[0].linear1.register_forward_hook(print)
    with pytest.raises(ValueError, match="never calls its linear1"):
        outputs(fused)


@pytest.mark.parametrize("positions", [None, "learned", "sinusoidal"])
def test_embedding(device, positions):
    embedding = lsaccel.nn.Embedding(11, 6, padding_idx=0, scale=3.0, positions=positions, max_length=4).to(device)
    copied, ids = copy.deepcopy(embedding), torch.tensor([[0, 0, 5, 10], [5, 10, 0, 0]], device=device)
    expected = 3.0 * nn.functional.embedding(ids, copied.weight, 0)
    if positions:
        expected = expected + copied.position_table[torch.tensor([[0, 0, 0, 1], [0, 1, 1, 1]])]
    assert relative_error(backward(embedding(ids)), backward(expected)) < ROUNDING
    assert relative_error(gradients(embedding), gradients(copied)) < ROUNDING


def test_embedding_refuses_bad_ids_and_lengths():
    embedding = lsaccel.nn.Embedding(11, 6, positions="sinusoidal", max_length=2)
    assert embedding.position_table[1, [0, 3]].tolist() == pytest.approx([0.8414710, 0.5403023])
    with pytest.raises(IndexError, match=r"must lie in \[0, 11\), but one is 11"):
        embedding(torch.tensor([11]))
    with pytest.raises(ValueError, match="length 3, but max_length is 2"):
        embedding(torch.tensor([1, 2, 3]))


def test_distributed_data_parallel_averages_gradients():
    code = """
import copy, torch, lsaccel.nn
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = lsaccel.nn.Transformer(16, 2, 1, 1, 20, dropout=0.0)
alone, x = copy.deepcopy(model), torch.randn(2, 5, 3, 16)
wrapped, own = torch.nn.parallel.DistributedDataParallel(model), x[torch.distributed.get_rank()]
for _ in range(2):
    wrapped(own, own).exp().sum().backward()
sum(alone(part, part).exp().sum() for part in x).backward()
for ours, expected in zip(model.parameters(), alone.parameters()):
    torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-4, atol=1e-4)
print("equal")
"""
    assert [rank.stdout.split()[-1] for rank in run_python(code, ranks=2).ranks] == ["equal", "equal"]
