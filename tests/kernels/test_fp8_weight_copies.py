"""The FP8 copies that Adam writes always end up as a cast of the weights would make them."""

import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.adam import Fp8Targets, Moments, Settings, adam_coefficients, adam_update, places_among
from lsaccel.ops.flat_tiles import cut_into_tiles
from lsaccel.ops.fp8.cast import cast_input, cast_with_next_weight
from lsaccel.ops.fp8.weight_copies import SCALE_PITCH, Copies, Matrix, settle_copies
from tests.support.backends import assert_close, to_backend

CPU = ReferenceBackend()
# The first matrix is two parameters. A vector without a copy follows it.
RANGES = [(0, 992), (992, 544), (1536, 41), (1664, 208 * 256)]
MATRICES = [Matrix(0, 0, 48, 32), Matrix(1664, 1536, 208, 256)]
TILING = cut_into_tiles(RANGES)
SIZE = sum(RANGES[-1])


class Optimizer:
    def __init__(self, backend, dtype, shadow=None):
        """With `shadow`, the products read the weights in that type, as under autocast."""
        self.read_dtype = shadow or dtype
        weights = (torch.rand(SIZE, generator=torch.Generator().manual_seed(0)) * 1.5 - 0.75).to(dtype)
        sizes = sum(matrix.size for matrix in MATRICES), len(MATRICES)
        copies = torch.zeros(sizes[0], dtype=torch.uint8), torch.ones(sizes[1], SCALE_PITCH), torch.ones(sizes[1]).int()
        places = torch.tensor(places_among(MATRICES, [start for start, _ in RANGES]))
        self.backend, self.weights = backend, to_backend(backend, weights)
        copies = Copies(*to_backend(backend, (torch.tensor(MATRICES), *copies)), CPU.dtype(weights.to(self.read_dtype)))
        self.targets = Fp8Targets(copies, to_backend(backend, places))
        self.copies = self.settle()

    def settle(self):
        return settle_copies(self.backend, self.weights, self.targets.copies)

    def update(self, wanted, skip=0.0):
        """Moves the weights to about `wanted`."""
        master = torch.zeros(TILING.state_size)
        for (start, length), at in zip(RANGES, TILING.state_starts, strict=True):
            master[at : at + length] = wanted[start : start + length]
        settings = torch.tensor([Settings(0.0, 0.9, 0.98, 1e-8)], dtype=torch.float64)
        settings, steps, skip, moments, tiles = to_backend(
            self.backend,
            (
                *(settings, torch.zeros(len(RANGES)).long(), torch.tensor([skip])),
                *(Moments(master, *torch.zeros(2, len(master))), torch.from_numpy(TILING.table)),
            ),
        )
        coefficients, _ = adam_coefficients(self.backend, settings, steps, skip=skip)
        gradients, copy = torch.ones_like(self.weights), self.weights
        if copy.dtype == torch.float32:
            moments, copy = moments._replace(weights=copy if skip else copy.copy_(wanted)), None
        adam_update(self.backend, coefficients, gradients, moments, copy, tiles=tiles, fp8=self.targets)

    def assert_copies_are_casts(self):
        for index, matrix in enumerate(MATRICES):
            weight = self.weights[matrix.start :][: matrix.size].view(matrix.outputs, -1).to("cpu", self.read_dtype)
            data, scale = cast_input(CPU, weight[:1].clone(), weight).weight
            assert_close(self.copies.scales[index, :1], scale, 0)
            if scale.isfinite():
                assert torch.equal(self.copies.data[matrix.first_byte :][: matrix.size].cpu(), data.flatten())


@pytest.fixture(params=["kernels", "references"])
def backend(request, kernel_backend):
    return kernel_backend if request.param == "kernels" else CPU


@pytest.mark.parametrize(
    ("dtype", "shadow"),
    [
        *((dtype, None) for dtype in (torch.float16, torch.bfloat16)),
        *((torch.float32, shadow) for shadow in (torch.float16, torch.bfloat16)),
        (torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_after_an_ordinary_update_adams_bytes_stand(backend, dtype, shadow):
    optimizer = Optimizer(backend, dtype, shadow)
    optimizer.assert_copies_are_casts()
    optimizer.update(optimizer.weights.cpu().float() * -1.01)
    optimizer.assert_copies_are_casts()
    optimizer.copies.data.fill_(7)
    optimizer.settle()
    assert (optimizer.copies.data == 7).all(), "nothing is cast again"


@pytest.mark.parametrize(
    ("dtype", "jump"),
    [
        *((torch.float16, jump) for jump in (0.0, 2.0**-10, 2.0, 100.0, 2.0**12, float("inf"), float("nan"))),
        *((torch.float32, jump) for jump in (2.0**-30, 2.0**12, 2.0**30)),  # two lie beyond the shadows' range
    ],
    ids=str,
)
@pytest.mark.parametrize("where", ["one element", "the sample", "all"])
def test_copies_follow_a_jump_in_range_and_the_way_back(backend, where, dtype, jump):
    optimizer = Optimizer(backend, dtype, torch.float16)
    usual = optimizer.weights.to("cpu", torch.float32, copy=True)
    jumped = usual.clone()
    for matrix in MATRICES:
        sample = torch.arange(32) * matrix.outputs // 32
        weight = jumped[matrix.start :][: matrix.size].view(matrix.outputs, -1)
        weight[{"one element": (-1, 3), "the sample": sample, "all": ...}[where]] *= jump
    for wanted, skip in ((jumped, 0.0), (usual, 1.0), (jumped / 256, 0.0), (usual, 0.0)):
        optimizer.update(wanted, skip)
        optimizer.settle()
        optimizer.assert_copies_are_casts()


@pytest.mark.parametrize(("matrices", "starts"), [(MATRICES, [0, 1001]), (MATRICES * 2, [0])])
def test_a_parameter_that_adam_could_not_copy_is_refused(matrices, starts):
    with pytest.raises(ValueError, match="one FP8 copy"):
        places_among(matrices, starts)


def test_weights_that_are_read_in_fp32_are_refused():
    with pytest.raises(ValueError, match="made of 16-bit weights"):
        Optimizer(CPU, torch.float32)


def test_a_copy_that_is_marked_stale_is_cast_again(backend):
    optimizer = Optimizer(backend, torch.float16)
    optimizer.weights[-1] = 0.3
    optimizer.copies.stale[1] = 1
    optimizer.settle()
    optimizer.assert_copies_are_casts()
    assert not optimizer.copies.stale.any()


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("copied", [(0,), (1,), (0, 1)], ids=str)
def test_a_cast_gives_the_same_factors_from_copies(backend, gradient, copied):
    generator = torch.Generator().manual_seed(0)
    shapes = (70, 144), (144, 272) if gradient else (272, 144), (400, 48)
    x, *weights = to_backend(backend, [torch.randn(shape, generator=generator).half() for shape in shapes])
    x[-1, 3] = weights[0][-1, 3] = weights[1][-1, 3] = 3000  # so that the second launch has work
    given = [cast_input(backend, each, each).weight if i in copied else each for i, each in enumerate(weights)]
    results = (cast_with_next_weight(backend, x, *each, gradient=gradient) for each in (given, weights))
    assert_close(*results, 0)
