"""The rows of the kernel tables. Imports no framework."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

GROUPS = ("dropout", "softmax", "attention", "layer-norm", "activation", "loss", "embedding", "sums", "adam", "spans")
# Parts of a kernel's name that select a variant. Layers never hand attention over to PyTorch.
IN_A_LAYER, NO_DROPOUT, ZIPF = " in a layer", ", no dropout", ", Zipf ids"

# LightSeq's grids.
_DROPOUT_MILLIONS = (0.1, 0.5, 1, 2, 5, 10, 20, 50, 100)
_SOFTMAX_SHAPES = (
    *((256, 32), (128, 64), (85, 96), (68, 128), (64, 160)),
    *((45, 192), (42, 224), (32, 256), (28, 288), (25, 320)),
)
_ATTENTION_SHAPES = (
    *((512, 16), (140, 28), (526, 28), (256, 32), (128, 64), (64, 128), (64, 256), (32, 512)),
    *((32, 1024), (16, 2048), (8, 4096), (4, 8192), (2, 16384)),
)
_DOCUMENTS = ((32, 1024), (8, 4096), (2, 16384))
_ROWS = (392, 3904, 14720)  # the mean batches of news text at --max-tokens 512, 4,096 and 15,000
# Inputs so large that a launch's fixed few microseconds no longer hide the kernel's bandwidth.
_LARGE_ROWS = 65536
_LARGE_SOFTMAX = (100, 320)


class KernelCell(NamedTuple):
    group: str
    kernel: str
    sizes: tuple[int, ...]
    precision: str = "fp16"
    compile_mode: str = "static"
    repeats: int = 7

    def key(self) -> dict[str, object]:
        return {"group": self.group, "kernel": self.kernel, "sizes": list(self.sizes), "precision": self.precision}


def kernel_cells(groups: Sequence[str], precisions: Sequence[str] | None, small: bool) -> list[KernelCell]:
    """Without `precisions`: fp16, with fp32 too for LightSeq's grids and for one shape of attention."""
    cells = []
    for group in groups:
        usual = ("fp32", "fp16") if group in ("dropout", "softmax") else ("fp16",)
        shapes = list(_shapes(group, small))
        cells += [KernelCell(group, *shape, precision) for precision in precisions or usual for shape in shapes]
        if group == "attention" and not precisions:
            cells.append(KernelCell(group, *shapes[0 if small else 1], "fp32"))
    return cells


def _shapes(group: str, small: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    rows, width, heads, vocabulary = ((56,), 128, 2, 512) if small else (_ROWS, 1024, 16, 32768)
    with_large = rows if small else (*rows, _LARGE_ROWS)
    parameters = 1 << (16 if small else 26)
    if group == "dropout":
        yield from (("dropout", (int(count * 1e6),)) for count in _DROPOUT_MILLIONS[: 1 if small else None])
    elif group == "softmax":
        for batch, length in ((4, 32),) if small else (*_SOFTMAX_SHAPES, _LARGE_SOFTMAX):
            yield "masked softmax", (batch, heads, length, length)
    elif group == "attention":
        for name in ("attention", "causal attention"):
            yield from ((name, (*shape, heads, 64)) for shape in (((4, 28),) if small else _ATTENTION_SHAPES))
            for variant, shapes in ((IN_A_LAYER, _ATTENTION_SHAPES[-4:]), (IN_A_LAYER + NO_DROPOUT, _DOCUMENTS)):
                yield from ((name + variant, (*shape, heads, 64)) for shape in (() if small else shapes))
    elif group == "layer-norm":
        for name in ("LayerNorm", "bias + dropout + residual + LayerNorm"):
            yield from ((name, (count, width)) for count in with_large)
    elif group == "activation":
        for name in ("bias + ReLU + dropout", "bias + GELU + dropout"):
            yield from ((name, (count, 4 * width)) for count in with_large)
    elif group == "loss":
        yield from (("label-smoothed cross-entropy", (count, vocabulary)) for count in rows)
    elif group == "embedding":
        for variant in ("", ZIPF):
            name = "embedding + positions + dropout" + variant
            yield from ((name, (count, vocabulary, width)) for count in with_large)
    elif group == "sums":
        yield from (("bias gradient", (count, 4 * width)) for count in rows)
        yield "gradient norm", (2 * parameters,)
    elif group == "adam":
        yield "Adam", (parameters,)
    else:
        yield "attention spans", (rows[-1] // 28, 28)
