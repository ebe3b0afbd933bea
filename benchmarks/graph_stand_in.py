"""CUDA graphs on a CPU: as on a card, a replay repeats operators on the same memory, and no Python.

So a pass that reads a value on the host, or keeps a tensor that was replaced, goes wrong here too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The operators whose results the host must wait for.
SYNCING = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal")


class RecordedGraph(TorchDispatchMode):
    refused: tuple[str, ...] = (*SYNCING, "lift_fresh")  # which makes a tensor of the host's data

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.last_result: Any = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in self.refused:
            raise RuntimeError(f"{func} is not permitted when a stream is capturing")
        call = partial(func, *args, **kwargs or {})
        self.last_result = call()
        self.calls.append(partial(_into, self.last_result, call))
        return self.last_result

    def replay(self) -> None:
        for call in self.calls:
            call()


def _into(result: Any, call: Callable[[], Any]) -> None:
    for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


@contextmanager
def graphs_on_cpu(graph_class: type[RecordedGraph] = RecordedGraph) -> Iterator[None]:
    @contextmanager
    def capture(graph: RecordedGraph, *_: object, capture_error_mode: str) -> Iterator[None]:
        with graph:
            yield
        graph.last_result.fill_(torch.nan)  # a capture computes nothing

    stream = SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "torch.cuda.CUDAGraph": graph_class,
        "torch.cuda.graph": capture,
        "torch.cuda.graph_pool_handle": lambda: (0, 1),
        "torch.cuda.Stream": lambda device: stream,
        "torch.cuda.current_stream": lambda device: stream,
        "torch.cuda.stream": nullcontext,
        "clanker.model.decode.draw._descending": lambda rows: rows.sort(descending=True).values,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        yield
