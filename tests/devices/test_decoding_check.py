"""The start-up check of decoding, with faults put into the compiler and the graphs."""

import pytest
import torch

from benchmarks.graph_stand_in import RecordedGraph, graphs_on_cpu
from clanker.devices import decoding_check
from clanker.devices.decoding_check import checked_runner
from clanker.model import Graphs, Kernels, kernels
from tests.support.networks import small_network


class StaleGraph(RecordedGraph):
    """Right the first time, as a graph is that has captured the address of a temporary."""

    def replay(self):
        super().replay()
        self.calls = []


class RefusedGraph(RecordedGraph):
    refused = ("index_put_",)


def as_it_is(function):
    return function


def wrong(function):
    if function.__name__ == "normalize_and_rotate":
        return lambda norm, x, cos, sin: function(norm, x, cos, -sin)
    return function


def broken(function):
    raise RuntimeError("ptxas died")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("graph", "compiler", "warning"),
    [
        (RecordedGraph, as_it_is, ""),
        (StaleGraph, as_it_is, "without CUDA graphs: a replayed pass gave wrong numbers"),
        (RefusedGraph, as_it_is, "without CUDA graphs: a replayed pass failed"),
        (RecordedGraph, wrong, "uncompiled: the compiled code gave wrong numbers"),
        (RecordedGraph, broken, "uncompiled: the compiled code failed (RuntimeError: ptxas died"),
    ],
)
def test_only_what_fails_is_given_up(graph, compiler, warning, dtype, monkeypatch, caplog):
    monkeypatch.setattr(decoding_check, "missing_build_tools", lambda: None)
    monkeypatch.setattr(kernels, "_compile", lambda function, *_: compiler(function))
    with graphs_on_cpu(graph):
        runner = checked_runner(small_network(adapter_rank=2), Kernels(dtype), True, Graphs)
    assert (runner.graphs is not None) == (graph is RecordedGraph)
    assert (runner.kernels.compiler is not None) == (compiler is as_it_is)
    assert warning in caplog.text and ("That costs" in caplog.text) == bool(warning)


def test_a_machine_with_no_compiler_still_replays_graphs(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    with graphs_on_cpu():
        runner = checked_runner(small_network(), Kernels(), True, Graphs)
    assert runner.graphs is not None and runner.kernels.compiler is None
    assert "apt-get install gcc" in caplog.text


def test_a_cpu_decodes_uncompiled_by_default():
    runner = checked_runner(small_network(), Kernels())
    assert (runner.graphs, runner.kernels) == (None, Kernels())
