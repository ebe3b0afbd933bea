"""How the network is computed. These choices change speed, memory and rounding, and no more."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from .attention import Attention, span_attention

Function = TypeVar("Function", bound=Callable[..., Any])

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # The patterns turn a sum of products into `addmm`, which first copies the addend. Left alone,
    # the sum is part of the next elementwise kernel.
    "pattern_matcher": False,
    # At the default, RoPE's gradient is written to memory in fp32 and read back by the norm's.
    "realize_reads_threshold": 8,
    # A sum over a block's keys is then written out, and is part of an elementwise kernel.
    "unroll_reductions_threshold": 17,
}


@dataclass(frozen=True)
class Kernels:
    dtype: torch.dtype = torch.float32  # of matrix products; weights stay wider
    attention: Attention = span_attention
    compiler: str | None = None  # a torch.compile backend
    recompute: bool = False
    residual: torch.dtype | None = None  # between blocks. None keeps the embedding's type
    split_reductions: bool = False  # a norm's two gradients are summed by separate kernels
    any_length: bool = False  # one compiled graph serves every count of tokens from 2 up

    def fuse(self, function: Function) -> Function:
        """Functions are compiled, never modules, so the weights' names stay as they are."""
        if self.compiler is None:
            return function
        compiled = _compile(function, self.compiler, self.split_reductions)
        return cast(Function, _for_any_length(compiled) if self.any_length else compiled)


def _for_any_length(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The first dimension of every tensor argument counts tokens."""

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


@functools.cache
def _compile(
    function: Callable[..., Any], backend: str, split_reductions: bool
) -> Callable[..., Any]:
    import torch._dynamo

    # A graph is compiled for each size of micro-batch, and for each stream of an objective.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    options = dict(_INDUCTOR_OPTIONS) if backend == "inductor" else None
    if options and split_reductions:
        options["triton.mix_order_reduction"] = False
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False, options=options)
