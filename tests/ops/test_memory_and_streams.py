"""What raw pointers could get wrong: strides, alignment, empty and huge tensors, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.column_sum import add_column_sums
from lsaccel.ops.contract import Parameter
from lsaccel.ops.cross_entropy import LOSS, Smoothing, cross_entropy_backward, cross_entropy_forward
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.embedding import embedding_forward
from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.softmax import softmax_backward, softmax_forward
from lsaccel.ops.table_gradient import add_table_gradient
from tests.support.backends import PoisonedCudaBackend, assert_close, to_backend
from tests.support.op_inputs import REFERENCE, Inputs, dropout

WIDTH = 512
LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].clone().expand(x.shape),
}


def every_op(backend, fresh, drop):
    """Both passes of each row-wise op. `fresh()` makes each matrix argument, since ops may overwrite them."""
    x = fresh()
    ids = torch.arange(len(x), device=x.device, dtype=torch.int32) % 5
    vectors = [Parameter(torch.linspace(1, 2, WIDTH, device=x.device)) for _ in range(4)]
    table, norm = Parameter(x.new_ones(5, WIDTH)), Norm(*vectors[:2])
    y = softmax_forward(backend, fresh())
    activated, saved = activation_forward(backend, fresh(), vectors[2], "gelu", drop)
    normed = layer_norm_forward(backend, fresh(), norm, dropout=drop)
    losses = cross_entropy_forward(backend, fresh(), ids, Smoothing(), -1)
    add_column_sums(backend, fresh(), vectors[3])
    add_table_gradient(backend, fresh(), ids, table, dropout=drop)
    return (
        (y, activated, normed, losses, apply_dropout(backend, fresh(), drop)),
        embedding_forward(backend, ids, fresh() if len(x) else table.value),
        softmax_backward(backend, fresh(), y),
        activation_backward(backend, fresh().contiguous(), saved, vectors[2], "gelu", drop),
        layer_norm_backward(backend, fresh(), normed.total, normed.statistics, norm, d_stream=fresh(), dropout=drop),
        cross_entropy_backward(backend, x.new_ones(()).expand(len(x)), fresh(), ids, losses, Smoothing(), -1),
        [parameter.gradient for parameter in (*vectors, table)],
    )


def expected_for(x, drop):
    return every_op(REFERENCE, x.cpu().contiguous().clone, to_backend(REFERENCE, drop))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_inputs(kernel_backend, layout):
    x, drop = to_backend(kernel_backend, (Inputs().normal(9, WIDTH), dropout(0.1)))
    assert_close(every_op(kernel_backend, lambda: layout(x), drop), expected_for(layout(x), drop))


def test_no_rows_give_zero_gradients(kernel_backend):
    for backend in (kernel_backend, REFERENCE):
        x, drop = to_backend(backend, (torch.zeros(0, WIDTH), dropout(0.1)))
        *_, gradients = every_op(backend, x.clone, drop)
        assert not any(gradient.any() for gradient in gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_kernels_wait_for_the_current_stream(layout):
    backend = PoisonedCudaBackend()
    source, drop = to_backend(backend, (Inputs().normal(300, WIDTH), dropout(0.1)))
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    every_op(backend, x.clone, drop)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run before the copy
        x.copy_(source)
        actual = every_op(backend, lambda: layout(x), drop)
    stream.synchronize()
    assert_close(actual, expected_for(layout(source), drop))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["global", "relaxed"])
def test_first_use_inside_a_graph_capture(mode):
    backend, graph = PoisonedCudaBackend(), torch.cuda.CUDAGraph()
    x, drop = to_backend(backend, (torch.zeros(40, WIDTH), dropout(0.1)))
    with torch.cuda.graph(graph, capture_error_mode=mode):
        actual = every_op(backend, x.clone, drop)
    for seed in (1, 2):
        x.copy_(Inputs(seed=seed).normal(40, WIDTH))
        drop.seed.fill_(seed)
        graph.replay()
        assert_close(actual, expected_for(x, drop))


@pytest.mark.gpu
def test_threads_launch_at_once():
    backend = PoisonedCudaBackend()
    drop = to_backend(backend, dropout(0.1))
    matrices = [Inputs(seed=seed).normal(20 + seed, WIDTH).cuda() for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: every_op(backend, x.clone, drop), matrices))
    assert_close(results, [expected_for(x, drop) for x in matrices])


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    backend = PoisonedCudaBackend()
    x, drop = to_backend(backend, (Inputs().normal(15_000, WIDTH), dropout(0.1)))
    first = every_op(backend, x.clone, drop)
    assert_close(every_op(backend, x.clone, drop), first, tolerance=0)
    assert_close(first, expected_for(x, drop))


@pytest.mark.gpu
def test_the_last_rows_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB of free GPU memory")
    backend, rows, vocabulary = PoisonedCudaBackend(), 65_600, 32_771
    logits = torch.randn(rows, vocabulary, dtype=torch.float16, device="cuda")
    targets = torch.full((rows,), vocabulary - 1, dtype=torch.int32, device="cuda")
    last = logits[-3:].double().requires_grad_()
    expected = F.cross_entropy(last, targets[-3:].long(), reduction="none", label_smoothing=0.1)
    expected.sum().backward()

    assert_close(softmax_forward(backend, logits)[-3:], last.softmax(1).half())
    kept = apply_dropout(backend, logits, to_backend(backend, dropout(0.5)))[-3:].clone()
    assert torch.equal(kept, 2 * logits[-3:] * (kept != 0)) and 0.48 < kept.ne(0).float().mean() < 0.52
    narrow = logits.flatten()[: logits.numel() // WIDTH * WIDTH].view(-1, WIDTH)
    normed = layer_norm_forward(backend, narrow, Norm(None, None)).output[-3:].clone()
    assert_close(normed, F.layer_norm(narrow[-3:].double(), (WIDTH,)))
    assert_close(activation_forward(backend, narrow, None, "gelu")[0][-3:], F.gelu(narrow[-3:].double()))

    smoothing, one = Smoothing.over_all(0.1, vocabulary), torch.ones((), device="cuda")
    results = cross_entropy_forward(backend, logits, targets, smoothing, -1)
    d_logits = cross_entropy_backward(backend, one, logits, targets, results, smoothing, -1, overwrite=True)
    assert_close((results[LOSS, -3:], d_logits[-3:]), (expected, last.grad))
