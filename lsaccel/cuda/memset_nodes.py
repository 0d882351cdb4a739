"""Replaces the memsets of single words in a captured graph with a kernel.

cuBLAS clears a counter before many of its products. Between two kernels of a graph, a memset leaves the card idle for
several microseconds, and a third kernel does not.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from lsaccel.cuda.driver import Driver

_MEMSET, _ALLOCATE, _FREE = 2, 10, 11  # values of CUgraphNodeType
_WORD = 4


class _Memset(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element_size", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )

    def clears_a_word(self) -> bool:
        return self.value == 0 and self.height == 1 and self.width * self.element_size == _WORD


class _Launch(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
    )


def replace_word_memsets(driver: Driver, graph: c_void_p, load: Callable[[], int]) -> None:
    """`load` returns a kernel whose one thread clears the word at its argument."""
    nodes = [c_void_p(node) for node in _nodes(driver, "cuGraphGetNodes", graph)]
    kinds = [_kind_of(driver, node) for node in nodes]
    if _ALLOCATE in kinds or _FREE in kinds:
        return  # the driver removes no node from such a graph
    for node in (node for node, kind in zip(nodes, kinds, strict=True) if kind == _MEMSET):
        memset = _Memset()
        driver.call("cuGraphMemsetNodeGetParams", node, byref(memset))
        if memset.clears_a_word() and memset.address % _WORD == 0:
            address = c_uint64(memset.address)
            arguments = (c_void_p * 1)(ctypes.addressof(address))
            _replace(driver, graph, node, _Launch(load(), (1, 1, 1), (1, 1, 1), 0, arguments))


def _replace(driver: Driver, graph: c_void_p, old: c_void_p, launch: _Launch) -> None:
    before = _nodes(driver, "cuGraphNodeGetDependencies", old)
    after = _nodes(driver, "cuGraphNodeGetDependentNodes", old)
    new = c_void_p()
    driver.call("cuGraphAddKernelNode", byref(new), graph, before or None, c_size_t(len(before)), byref(launch))
    for later in after:
        driver.call("cuGraphAddDependencies", graph, byref(new), byref(c_void_p(later)), c_size_t(1))
    driver.call("cuGraphDestroyNode", old)


def _nodes(driver: Driver, query: str, owner: c_void_p) -> ctypes.Array[c_void_p]:
    count = c_size_t()
    driver.call(query, owner, None, byref(count))
    nodes = (c_void_p * count.value)()
    if nodes:
        driver.call(query, owner, nodes, byref(count))
    return nodes


def _kind_of(driver: Driver, node: c_void_p) -> int:
    kind = ctypes.c_int()
    driver.call("cuGraphNodeGetType", node, byref(kind))
    return kind.value
