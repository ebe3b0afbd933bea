"""A block's linear maps. One may carry a low-rank adapter (Hu et al., LoRA).

An adapter may apply to some tokens only. The others get exactly what the plain weight gives.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Gate = bool | Tensor  # which tokens an adapter applies to: all, none, or by a bool [tokens, 1]

_ONEDNN_LEAST_WEIGHTS = 2**16  # a smaller product takes less time than oneDNN's call
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Uncompiled decoding on an x86 CPU goes to oneDNN, which is faster than MKL at few rows."""
    if (
        _HAS_ONEDNN
        and not torch.compiler.is_compiling()
        and torch.is_inference_mode_enabled()
        and x.is_cpu
        and x.dtype == torch.float32
        and weight.numel() >= _ONEDNN_LEAST_WEIGHTS
    ):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return F.linear(x, weight)


class Projection(nn.Linear):
    def __init__(
        self, in_width: int, out_width: int, adapter_rank: int = 0, bias: bool = False
    ) -> None:
        super().__init__(in_width, out_width, bias=bias)
        self.adapter_rank = adapter_rank
        if adapter_rank:
            self.adapter_in = nn.Parameter(torch.empty(adapter_rank, in_width))
            self.adapter_out = nn.Parameter(torch.empty(out_width, adapter_rank))

    def forward(self, x: Tensor, gate: Gate = False) -> Tensor:
        """In the type of `x`, which is [tokens, in_width]."""
        out = linear(x, self.weight.to(x.dtype))
        if self.bias is not None:
            out = out + self.bias.to(x.dtype)
        if not self.adapter_rank or gate is False:
            return out
        low_rank = F.linear(x, self.adapter_in.to(x.dtype))
        if isinstance(gate, Tensor):
            low_rank = low_rank * gate
        return out + F.linear(low_rank, self.adapter_out.to(x.dtype))
