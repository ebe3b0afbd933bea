"""Decoding as a GPU does it: the emitted kernels, interpreted, within recorded graphs.

It counts the waits for the device and the compilations while sequences join and leave a batch.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

from benchmarks.cuda_code.emitting import Kernel, Launcher, emit_cuda_code
from benchmarks.cuda_code.fake_card import FakeCard, pretend
from benchmarks.cuda_code.interpreter import Interpreter
from benchmarks.graph_stand_in import SYNCING, RecordedGraph, graphs_on_cpu
from clanker.devices.decoding_check import checked_runner
from clanker.model import (
    BlockDiffusion,
    Decoding,
    Graphs,
    Kernels,
    Network,
    NetworkConfig,
    Objective,
    Runner,
    Sampling,
    Task,
    random_network,
)

CPU = torch.device("cpu")
_PASSES, _MOST_SEQUENCES, _JOINING_CHANCE = 200, 6, 0.2
_CONFIG = NetworkConfig(
    512, 511, 128, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=32, d_ff=256, adapter_rank=16
)
_STRATEGIES = ("causal", "speculative", "threshold")  # one for each causal decoder
_CONTEXT = 1024


class Syncs(TorchDispatchMode):
    """Counts what would wait for a card: an operator's value, or a tensor read by the host."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        indexes = args[1] if name in ("index", "index_put_") else ()
        self.count += name in SYNCING or any(
            isinstance(index, Tensor) and index.dtype == torch.bool for index in indexes
        )
        result = func(*args, **kwargs or {})
        if name == "rand":  # a sequence's generator is the host's, beside a card too
            vars(result)["is_on_host"] = True
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def counted(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
            def call(tensor: Tensor) -> Any:
                is_ours = _get_current_dispatch_mode() is not None  # and not the interpreter's
                self.count += is_ours and not hasattr(tensor, "is_on_host")
                with _disable_current_modes():
                    result = method(tensor)
                if isinstance(result, Tensor):
                    result = result.detach()
                    vars(result)["is_on_host"] = True
                return result

            return call

        with ExitStack() as stack, self:
            for name in ("cpu", "numpy", "tolist"):
                stack.enter_context(patch.object(Tensor, name, counted(getattr(Tensor, name))))
            yield


def recorded(launch: Launcher) -> Launcher:
    """A kernel that is launched during a capture joins the graph, as an operator does."""

    def unseen(kernel: Kernel, arguments: Sequence[Any]) -> None:
        with _disable_current_modes():
            launch(kernel, arguments)

    def record_and_launch(kernel: Kernel, arguments: Sequence[Any]) -> None:
        if isinstance(graph := _get_current_dispatch_mode(), RecordedGraph):
            graph.calls.append(partial(unseen, kernel, arguments))
        unseen(kernel, arguments)

    return record_and_launch


def gpu_runner(network: Network) -> Runner:
    """The product's own choice for a card, which must have passed its start-up check."""
    runner = checked_runner(network.requires_grad_(False), Kernels(torch.bfloat16), True, Graphs)
    if runner.graphs is None or runner.kernels.compiler is None:
        raise RuntimeError("The decoding pass failed its start-up check.")
    return runner


def task_of(
    objective: Objective, prompt: Sequence[int], count: int, sampling: Sampling
) -> tuple[Task, Decoding]:
    tokens = np.array([*prompt, *[objective.mask_id] * count])
    masked, generator = np.arange(len(tokens)) >= len(prompt), torch.Generator().manual_seed(0)
    state = Decoding(tokens, masked, generator, _CONTEXT, frozenset([objective.eot_id]))
    return Task(objective.decoder(state, sampling), len(tokens)), state


def decode(card: FakeCard, _: object, scratch: Path) -> dict[str, Any]:
    interpreter = Interpreter()
    pretend(card, scratch)
    emit_cuda_code(CPU, recorded(interpreter.launch))
    compiled = torch._dynamo.utils.counters["stats"]
    results: dict[str, Any] = {}
    with graphs_on_cpu():
        runner = gpu_runner(random_network(_CONFIG, CPU, torch.bfloat16))
        results["compiled_in_warm_up"] = compiled["unique_graphs"]
        for strategy in _STRATEGIES:
            before = compiled["unique_graphs"], interpreter.launches
            results[strategy] = _busy_passes(runner, strategy) | {
                "recompiles": compiled["unique_graphs"] - before[0],
                "kernels_launched": interpreter.launches - before[1],
            }
    each = [results[strategy] for strategy in _STRATEGIES]
    return {
        "decode_syncs": max(figures["syncs"] for figures in each),
        "decode_recompiles": sum(figures["recompiles"] for figures in each),
        "decoding": results,
    }


def _busy_passes(runner: Runner, strategy: str) -> dict[str, int]:
    """Sequences of many lengths and settings come at random, and leave when they are done."""
    objective = BlockDiffusion(mask_id=_CONFIG.mask_id, eot_id=0, block_len=4)
    samplings = itertools.cycle(
        [Sampling(strategy, temperature=0), Sampling(strategy, temperature=0.2, top_p=0.95)]
    )
    rng, syncs, most, joined = np.random.default_rng(0), Syncs(), 0, 0
    active: list[Task] = []
    with patch.object(Graphs, "_capture", autospec=True, side_effect=Graphs._capture) as capture:
        for _ in range(_PASSES):
            if not active or (len(active) < _MOST_SEQUENCES and rng.random() < _JOINING_CHANCE):
                prompt = rng.integers(_CONFIG.mask_id, size=rng.integers(48)).tolist()
                count = int(rng.integers(4, 32))
                active.append(task_of(objective, prompt, count, next(samplings))[0])
                joined += 1
            syncs.count = 0
            with syncs.watching():
                runner.step(active)
            most = max(most, syncs.count)
            active = [task for task in active if task.query is not None]
    runner.cancel(active)
    return {"syncs": most, "sequences": joined, "graphs_captured": capture.call_count}
