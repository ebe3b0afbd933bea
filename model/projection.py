"""A block's linear maps. One may carry a low-rank adapter (Hu et al., LoRA).

An adapter applies to some tokens only, so the others get exactly what the plain weight gives.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Gate = bool | Tensor  # which tokens an adapter applies to: all, none, or by a bool [tokens, 1]


class Projection(nn.Linear):
    def __init__(self, in_width: int, out_width: int, adapter_rank: int = 0) -> None:
        super().__init__(in_width, out_width, bias=False)
        self.adapter_rank = adapter_rank
        if adapter_rank:
            self.adapter_in = nn.Parameter(torch.empty(adapter_rank, in_width))
            self.adapter_out = nn.Parameter(torch.empty(out_width, adapter_rank))

    def forward(self, x: Tensor, gate: Gate = False) -> Tensor:
        """In the type of `x`, which is [tokens, in_width]."""
        out = F.linear(x, self.weight.to(x.dtype))
        if not self.adapter_rank or gate is False:
            return out
        low_rank = F.linear(x, self.adapter_in.to(x.dtype))
        if isinstance(gate, Tensor):
            low_rank = low_rank * gate
        return out + F.linear(low_rank, self.adapter_out.to(x.dtype))
