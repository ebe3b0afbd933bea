"""CUDA graphs of passes. A replay launches a whole pass's kernels in one call.

A graph holds the addresses of its tensors. Its input is copied to the same place each time, and all
graphs must be dropped when a tensor that they read is replaced.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Compute = Callable[[Tensor], Tensor]

_MOST_GRAPHS = 512


@dataclass(frozen=True)
class Captured:
    input: Tensor
    output: Tensor
    replay: Callable[[], object]


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Hashable, Captured] = {}
        self._pool: Any = None  # one graph runs at a time, so all share memory
        self._stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        return len(self._captured)

    def run(self, key: Hashable, compute: Compute, packed: Tensor) -> Tensor:
        """`compute(packed)`, valid until the next call. A key's first call computes it twice."""
        if key not in self._captured:
            if len(self) == _MOST_GRAPHS:
                self.clear()
            self._captured[key] = self._capture(compute, packed.clone())
        captured = self._captured[key]
        captured.input.copy_(packed)
        captured.replay()
        return captured.output

    def clear(self) -> None:
        self._captured, self._pool = {}, None  # a pool cannot outlive its last graph

    def _capture(self, compute: Compute, static: Tensor) -> Captured:
        cuda = torch.cuda
        stream = self._stream = self._stream or cuda.Stream(self._device)
        self._pool = self._pool or cuda.graph_pool_handle()
        # Compiling, tuning and cuBLAS's set-up cannot be captured, so an ordinary pass goes first.
        stream.wait_stream(cuda.current_stream(self._device))
        with cuda.stream(stream):
            compute(static)
        cuda.current_stream(self._device).wait_stream(stream)
        graph = cuda.CUDAGraph()
        # A server's other threads may use the GPU meanwhile.
        with cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            output = compute(static)
        return Captured(static, output, graph.replay)
