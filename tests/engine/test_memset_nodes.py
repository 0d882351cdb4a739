"""Memsets of one word become kernels in a graph, and nothing else about the graph changes."""

import ctypes
from unittest import mock

import pytest
import torch

from lsaccel.cuda import memset_nodes
from lsaccel.engine.graphs import capturer_for

KERNEL, MEMSET, ALLOCATE = 0, 2, 10
FUNCTION = 77


class StandInGraph:
    """Answers the driver's calls for a graph. A memset is `(address, value, element_size, width, height)`."""

    def __init__(self, nodes, edges):
        self.nodes, self.edges = dict(nodes), set(edges)

    def call(self, name, *args):
        getattr(self, name)(*(getattr(arg, "_obj", arg) for arg in args))

    def _list(self, found, nodes, count):
        count.value = len(found)
        if nodes is not None:
            nodes[:] = found

    def cuGraphGetNodes(self, graph, *result):
        self._list(list(self.nodes), *result)

    def cuGraphNodeGetDependencies(self, node, *result):
        self._list([first for first, second in self.edges if second == node.value], *result)

    def cuGraphNodeGetDependentNodes(self, node, *result):
        self._list([second for first, second in self.edges if first == node.value], *result)

    def cuGraphNodeGetType(self, node, kind):
        kind.value = self.nodes[node.value][0]

    def cuGraphMemsetNodeGetParams(self, node, memset):
        memset.address, memset.value, memset.element_size, memset.width, memset.height = self.nodes[node.value][1:]

    def cuGraphAddKernelNode(self, new, graph, before, count, launch):
        new.value = ctypes.c_uint64.from_address(launch.arguments[0]).value  # named after the word that it clears
        self.nodes[new.value] = (KERNEL, launch.function)
        self.edges |= {(before[index], new.value) for index in range(count.value)}

    def cuGraphAddDependencies(self, graph, first, second, count):
        self.edges.add((first.value, second.value))

    def cuGraphDestroyNode(self, node):
        del self.nodes[node.value]
        self.edges = {edge for edge in self.edges if node.value not in edge}


def edited(nodes, edges):
    graph = StandInGraph(nodes, edges)
    memset_nodes.replace_word_memsets(graph, ctypes.c_void_p(1), lambda: FUNCTION)
    return graph.nodes, graph.edges


def test_each_kernel_takes_over_its_memsets_edges():
    others = {2: (KERNEL,), 4: (KERNEL,), 5: (KERNEL,)}
    memsets = {1: (MEMSET, 400, 0, 1, 4, 1), 3: (MEMSET, 800, 0, 4, 1, 1)}
    nodes, edges = edited(others | memsets, {(1, 3), (2, 3), (3, 4), (3, 5)})
    assert nodes == others | {400: (KERNEL, FUNCTION), 800: (KERNEL, FUNCTION)}
    assert edges == {(400, 800), (2, 800), (800, 4), (800, 5)}


@pytest.mark.parametrize(
    "nodes",
    [
        {1: (MEMSET, 400, 1, 1, 4, 1)},
        {1: (MEMSET, 400, 0, 4, 2, 1)},
        {1: (MEMSET, 400, 0, 1, 2, 1)},
        {1: (MEMSET, 400, 0, 1, 4, 2)},
        {1: (MEMSET, 402, 0, 1, 4, 1)},
        {1: (MEMSET, 400, 0, 1, 4, 1), 2: (ALLOCATE,)},
    ],
    ids=["not zero", "longer", "shorter", "two rows", "unaligned", "beside an allocation"],
)
def test_other_memsets_stay(nodes):
    assert edited(nodes, ()) == (nodes, set())


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.8", reason="earlier versions do not hand out their graphs")
def test_a_replay_clears_the_word_in_its_turn(monkeypatch):
    from cupy.cuda import runtime

    replace = mock.Mock(wraps=memset_nodes._replace)
    monkeypatch.setattr(memset_nodes, "_replace", replace)
    words, capturer = torch.ones(3, dtype=torch.int32, device="cuda"), capturer_for(torch.device("cuda"))
    with capturer.capture(capturer.new_pool()) as graph:
        words.add_(1)
        runtime.memsetAsync(words[1:].data_ptr(), 0, 4, torch.cuda.current_stream().cuda_stream)
        words.add_(10)
    graph.replay()
    graph.replay()
    assert (words.tolist(), replace.call_count) == ([23, 10, 23], 1)
