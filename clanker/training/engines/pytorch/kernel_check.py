"""No fast kernel is trusted before it matches fp32 on a micro-batch of training's own shape.

A compiler writes other kernels for other shapes, so the network that is checked has the run's
widths and vocabulary. It has one layer, whose graphs are the ones that training goes on to use.
"""

import gc
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from clanker.console.log import log
from clanker.devices.fallbacks import warn_of_fallback
from clanker.devices.kernel_choice import tf32_products
from clanker.devices.toolchain import missing_build_tools
from clanker.errors import ClankerError, summary_of
from clanker.model import (
    Batch,
    Kernels,
    Network,
    NetworkConfig,
    has_flash_3,
    random_network,
    span_attention,
    use_flash_3,
)

_TOLERANCE = 0.08  # of each gradient's norm; bf16 rounding stays several times below it
_LOSS_SCALE = 1024.0  # keeps fp16 gradients above underflow
_UNCOMPILED_TOKENS = 4096  # at once, since uncompiled code takes much more memory


def _loss_and_gradients(network: Network, parts: list[Batch], kernels: Kernels) -> list[Tensor]:
    """Summed over the parts of a batch."""
    network.zero_grad()
    losses = []
    for part in parts:
        loss = network(part.to(network.head.device), kernels)
        loss.backward()
        losses.append(loss.detach())
    grads = [weight.grad for weight in network.parameters() if weight.grad is not None]
    return [torch.stack(losses).sum(), *grads]


@dataclass
class KernelCheck:
    """A session's checks, and the fallbacks that they led to."""

    config: NetworkConfig
    device: torch.device
    fallbacks: dict[str, str] = field(default_factory=dict)
    flash_3: bool = False
    _seen: set[Hashable] = field(default_factory=set)

    def available(self, wanted: Kernels, major: int | None) -> Kernels:
        """`wanted`, less what this machine lacks. `major` is the card's compute capability."""
        if major is None:
            return wanted
        if wanted.compiler and (missing := missing_build_tools()):
            self.fall_back("uncompiled", missing)
            wanted = replace(wanted, compiler=None)
        if wanted.attention is span_attention:
            self.fall_back("no_flash", "that needs an Ampere card or newer, and bf16 or fp16")
        elif major == 9 and has_flash_3():
            try:
                use_flash_3(True)
                self.flash_3 = True
            except Exception as error:  # a build for another torch raises all kinds
                self.fall_back("no_flash_3", f"version 3 failed to load ({summary_of(error)})")
        return wanted

    def checked(self, kernels: Kernels, batch: Batch, shape: Hashable) -> Kernels:
        """`kernels`, less whatever fails or gives wrong numbers. Each `shape` is checked once."""
        key = (shape, len(batch.tokens), batch.spans.causal, batch.noisy and batch.noisy.capacity)
        if (kernels, key) in self._seen or replace(kernels, recompute=False) == Kernels():
            return kernels
        try:
            # Each candidate replaces one that has failed, so the last is kept whatever happens.
            for candidate in self._candidates(kernels, _with_random_targets(batch, self.config)):
                kernels = candidate
        except torch.OutOfMemoryError:
            tokens = f"{len(batch.tokens):,}"
            log.warning("There is too little memory to check the kernels on %s tokens.", tokens)
        self._seen.add((kernels, key))
        gc.collect()
        torch.cuda.empty_cache()
        return kernels

    def fall_back(self, kind: str, cause: str) -> None:
        self.fallbacks[kind] = cause
        warn_of_fallback(kind, cause)

    def _candidates(self, kernels: Kernels, batch: Batch) -> Iterator[Kernels]:
        """Ever simpler kernels, until some agree with the reference."""
        network = random_network(replace(self.config, n_layers=1), self.device, kernels.dtype)
        in_parts = [batch.part(*edges) for edges in batch.parts(_UNCOMPILED_TOKENS)]
        with tf32_products(self.device, allowed=False):
            expected = _loss_and_gradients(network, in_parts, Kernels())

        def problem_of(kernels: Kernels, parts: list[Batch]) -> str | None:
            try:
                results = _loss_and_gradients(network, parts, kernels)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # kernels and compilers raise all kinds
                return f"failed ({summary_of(error)})"
            pairs = zip(results, expected, strict=True)
            agrees = all((got - right).norm() <= _TOLERANCE * right.norm() for got, right in pairs)
            return None if agrees else "gave wrong numbers"

        while problem := problem_of(kernels, [batch]):
            if kernels.compiler and not problem_of(replace(kernels, compiler=None), in_parts):
                kernels = self._with_simpler_compiler(kernels, problem)
            else:
                kernels = self._with_simpler_attention(kernels, problem)
            yield kernels

    def _with_simpler_compiler(self, kernels: Kernels, problem: str) -> Kernels:
        """Inductor's fused reductions have corrupted gradients before (pytorch 193061, 190796)."""
        if kernels.split_reductions:
            self.fallbacks.pop("split_reductions", None)
            self.fall_back("uncompiled", f"the compiled code {problem}")
            return replace(kernels, compiler=None)
        self.fall_back("split_reductions", f"the compiled code {problem}")
        return replace(kernels, split_reductions=True)

    def _with_simpler_attention(self, kernels: Kernels, problem: str) -> Kernels:
        if self.flash_3:
            use_flash_3(False)
            self.flash_3 = False
            self.fall_back("no_flash_3", f"version 3 {problem}")
            return kernels
        if kernels.attention is span_attention:
            raise ClankerError(
                f"Even the uncompiled SDPA kernels {problem} here. Try --precision fp32."
            )
        self.fallbacks.pop("no_flash_3", None)
        self.fall_back("no_flash", f"that kernel {problem}")
        return replace(kernels, attention=span_attention)


def _with_random_targets(batch: Batch, config: NetworkConfig) -> Batch:
    """Every position is scored, so that every row of every kernel carries a gradient."""
    generator = torch.Generator().manual_seed(0)

    def scoring(count: int) -> dict[str, Any]:
        drawn = torch.randint(config.vocab_size - 1, (count,), generator=generator)
        weights = torch.full((count,), _LOSS_SCALE / len(batch.tokens), dtype=torch.float64)
        return {"targets": drawn + (drawn >= config.mask_id), "weights": weights}

    batch = batch.worst_case_for_memory(0)
    noisy = batch.noisy and replace(batch.noisy, **scoring(len(batch.noisy.scored)))
    return replace(batch, noisy=noisy, **scoring(len(batch.scored)))
