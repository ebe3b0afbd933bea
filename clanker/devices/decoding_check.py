"""No compiled or replayed decoding pass is trusted before it matches the plain one in fp32.

The network that is checked has one layer of the model's widths, so the code that is compiled for it
is the code that decoding goes on to use. The check is thereby the warm-up too.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from clanker.console.log import log
from clanker.devices.fallbacks import warn_of_fallback
from clanker.devices.toolchain import missing_build_tools
from clanker.errors import summary_of
from clanker.model import (
    Decoder,
    Draw,
    Graphs,
    Kernels,
    Layout,
    Network,
    Prefill,
    Query,
    Runner,
    Sampling,
    Task,
    random_network,
)

_VOCAB_SIZE = 8192  # the head is not compiled, so its size does not matter
_TOLERANCE = 0.15  # in nats; bf16 rounding stays several times below it
# Rows, width and prompt length. A shape comes twice, so that its graph gets new inputs.
_BATCHES = ((1, 1, 9), (1, 1, 9), (3, 5, 9), (3, 5, 9), (2, 1, 9), (1, 2, 1024))


def checked_runner(
    network: Network,
    kernels: Kernels,
    compiled: bool | None = None,
    graphs: Callable[[torch.device], Graphs] | None = None,
) -> Runner:
    """The fastest runner that gives right numbers. By default only a GPU compiles and replays."""
    device = network.head.device
    if device.type == "cuda":
        graphs, compiled = graphs or Graphs, compiled is not False
    if not (graphs or compiled):
        return Runner(network, kernels)
    check = _Check(network)
    if graphs and (problem := check.problem_of(kernels, graphs(device))):
        warn_of_fallback("no_graphs", f"a replayed pass {problem}")
        graphs = None
    if compiled:
        fast = replace(kernels, compiler="inductor", any_length=True)
        if not (cause := missing_build_tools()):
            log.info("Compiling the decoding pass. --compile off starts sooner, and runs slower.")
            problem = check.problem_of(fast, graphs(device) if graphs else None)
            cause = problem and f"the compiled code {problem}"
        if cause:
            warn_of_fallback("uncompiled_decoding", cause)
        else:
            kernels = fast
    del check  # so that the cache is sized by the memory that is free without it
    return Runner(network, kernels, graphs(device) if graphs else None)


class _Check:
    def __init__(self, model: Network) -> None:
        vocab_size = min(model.config.vocab_size, _VOCAB_SIZE)
        config = replace(model.config, n_layers=1, vocab_size=vocab_size, mask_id=vocab_size - 1)
        self._network = random_network(config, model.head.device).requires_grad_(False)
        for name, weight in self._network.named_parameters():
            weight.data = weight.data.to(model.get_parameter(name).dtype)
        self._expected = self._log_chances(Runner(self._network, Kernels()))

    def problem_of(self, kernels: Kernels, graphs: Graphs | None) -> str | None:
        try:
            got = self._log_chances(Runner(self._network, kernels, graphs))
        except Exception as error:  # kernels and compilers raise all kinds
            return f"failed ({summary_of(error)})"
        return None if np.abs(got - self._expected).max() <= _TOLERANCE else "gave wrong numbers"

    def _log_chances(self, runner: Runner) -> np.ndarray:
        """Of the likeliest tokens. Unlike their ids, these hardly move where two nearly tie."""
        generator, chances = np.random.default_rng(0), list[float]()

        def script(width: int, start: int) -> Decoder:
            def tokens(count: int) -> np.ndarray:
                return generator.integers(self._network.config.vocab_size, size=count)

            yield Prefill(tokens(start), 0, is_causal=True)
            draws, everyone = [Draw(width - 1, 0.5, frozenset())], range(width)
            # A nucleus so small holds only the likeliest token, and still takes the whole draw.
            for layout, sampling in (
                (Layout.causal(width), Sampling(temperature=0)),
                (Layout.block(width, is_noisy=True), Sampling(top_p=1e-9)),
            ):
                answer = yield Query(tokens(width), start, start, layout, sampling, draws, everyone)
                chances.extend([*answer.chances, *np.ravel(answer.draft_chances)])
                start += width

        for rows, width, start in _BATCHES:
            runner.run([Task(script(width, start), start + 2 * width) for _ in range(rows)])
        return np.log(chances)
