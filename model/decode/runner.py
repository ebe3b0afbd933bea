"""Running many decoders side by side. A sequence joins or leaves between any two passes."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, cast

import torch

from ..batch import to_device
from ..kernels import Kernels
from ..network import Network
from .cache import bucket
from .graphs import Graphs
from .packing import Shape, extent, pack, unpack
from .passes import Passes
from .queries import Answer, Decoder, Prefill, Query

# Up to about this many tokens, a GPU's pass takes the time of reading the weights, and guesses are
# free. So the sequences share them out, and a large batch does not speculate.
_SPECULATION_TOKENS = 256
_PREFILL_TOKENS = 16_384  # in one pass, unless one sequence has more
_MOST_SEQUENCES = 64


class Task:
    """A decoder under way. It has a row of the cache until it has no `query` left."""

    def __init__(self, decoder: Decoder, cache_len: int) -> None:
        self._decoder = decoder
        self.cache_len = cache_len  # the most tokens that it will have in the cache
        self.query = next(decoder, None)
        self.passes = 0  # of the network, apart from those that only fill the cache

    def advance(self, answer: Answer) -> None:
        self.passes += len(answer.tokens) > 0
        try:
            self.query = self._decoder.send(answer)
        except StopIteration:
            self.query = None

    def close(self) -> None:
        self.query = None
        self._decoder.close()


AnyTask = TypeVar("AnyTask", bound=Task)


class Runner:
    """With `graphs`, a pass is padded to one of a few shapes, and is replayed."""

    def __init__(self, network: Network, kernels: Kernels, graphs: Graphs | None = None) -> None:
        self.kernels, self.graphs = kernels, graphs
        self._passes = Passes(network, kernels)
        self.cache, self.device = self._passes.cache, self._passes.device
        self._captured_over = (0, 0, 0)  # the cache's version, and the lengths of two tables
        self._lock = threading.RLock()

    def fits(self, cache_lens: Sequence[int]) -> bool:
        """Whether sequences of these lengths may run together. One alone always may."""
        return len(cache_lens) == 1 or self.cache.fits(len(cache_lens), max(cache_lens))

    def run(
        self, tasks: Sequence[AnyTask], watch: Callable[[Sequence[AnyTask]], None] | None = None
    ) -> None:
        """Finish them all. One that ends makes room for the next. `watch` sees those under way."""
        waiting = deque(task for task in tasks if task.query is not None)
        active: list[AnyTask] = []
        try:
            while waiting or active:
                while waiting and self._admits([*active, waiting[0]]):
                    active.append(waiting.popleft())
                self.step(active)
                if watch is not None:
                    watch(active)
                active = [task for task in active if task.query is not None]
        finally:
            self.cancel(active)

    def step(self, tasks: Sequence[Task]) -> None:
        """A prefill for those that ask for one, and then one pass for all that ask for tokens."""
        with self._lock, torch.inference_mode():
            try:
                self._prefill([task for task in tasks if isinstance(task.query, Prefill)])
                self._draw([task for task in tasks if not isinstance(task.query, Prefill | None)])
            except BaseException:
                for task in tasks:
                    task.close()
                raise
            finally:
                self._release()

    def cancel(self, tasks: Sequence[Task]) -> None:
        with self._lock, torch.inference_mode():
            for task in tasks:
                task.close()
            self._release()

    def _admits(self, batch: Sequence[Task]) -> bool:
        return len(batch) <= _MOST_SEQUENCES and self.fits([task.cache_len for task in batch])

    def _prefill(self, tasks: Sequence[Task]) -> None:
        groups: list[dict[int, Prefill]] = []
        room = 0
        for task in tasks:
            part = cast(Prefill, task.query)
            if len(part.tokens) > room:
                groups.append({})
                room = _PREFILL_TOKENS
            groups[-1][self.cache.claim(task, part.start + len(part.tokens))] = part
            room -= len(part.tokens)
        for group in groups:
            self.cache.grow()
            self._passes.prefill(group)
        for task in tasks:
            task.advance(Answer())

    def _draw(self, tasks: Sequence[Task]) -> None:
        if not tasks:
            return
        width = _SPECULATION_TOKENS // bucket(len({*self.cache.owners, *tasks}))
        queries: dict[int, Query] = {}
        for task in tasks:
            query = task.query(width) if callable(task.query) else cast(Query, task.query)
            queries[self.cache.claim(task, extent(query))] = query
        self.cache.grow()
        shape = Shape.of(queries) if self.graphs is None else Shape.of(queries).padded()
        packed = pack(queries, shape, self._passes.bans, self._passes.shapings)
        packed = to_device(packed, self.device)
        answers = unpack(self._compute(shape, packed), queries, shape)
        for task, answer in zip(tasks, answers, strict=True):
            task.advance(answer)

    def _compute(self, shape: Shape, packed: torch.Tensor) -> torch.Tensor:
        if self.graphs is None:
            return self._passes.drawing(shape, packed)
        tables = (len(self._passes.bans.table), len(self._passes.shapings.table))
        if (tensors := (self.cache.version, *tables)) != self._captured_over:
            self.graphs.clear()
            self._captured_over = tensors
        return self.graphs.run(shape, partial(self._passes.drawing, shape), packed)

    def _release(self) -> None:
        """An empty cache gives its memory back, unless graphs are captured over it."""

        def is_done(owner: object) -> bool:
            return cast(Task, owner).query is None

        if self.graphs is None and all(map(is_done, self.cache.owners)):
            self.cache.clear()
        self.cache.release(is_done)
