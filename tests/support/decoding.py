"""Decoders run by the product's own runner, and a stand-in for CUDA graphs on a CPU."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from clanker.model.decode import draw
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clanker.model import Decoding, Task


def state_of(tokens, mask_id, seed=0, context=64, banned=(), stop_ids=()):
    tokens, generator = np.array(tokens, np.int64), np.random.default_rng(seed)
    return Decoding(
        tokens, tokens == mask_id, generator, context, frozenset(banned), frozenset(stop_ids)
    )


def finish(runner, decoder, states, sampling):
    """The finished sequences, and the most passes that one of them took."""
    tasks = [Task(decoder(state, sampling), len(state.tokens)) for state in states]
    runner.run(tasks)
    return [state.tokens.tolist() for state in states], max(task.passes for task in tasks)


class RecordedGraph(TorchDispatchMode):
    """As a CUDA graph does, it replays operators on the same memory, and runs no Python."""

    REFUSED = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in self.REFUSED:
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record_graphs(monkeypatch, graph_class=RecordedGraph):
    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        with graph:
            yield
        graph.calls[-1][-1].fill_(torch.nan)  # a capture computes nothing

    stream = SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "CUDAGraph": graph_class,
        "graph": capture,
        "graph_pool_handle": lambda: (0, 1),
        "Stream": lambda device: stream,
        "current_stream": lambda device: stream,
        "stream": nullcontext,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(draw, "_descending", lambda rows: rows.sort(descending=True).values)
