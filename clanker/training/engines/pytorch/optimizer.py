"""Muon for the blocks' matrices (Jordan et al., 2024), and AdamW for the rest.

Every rank holds the whole state, so a checkpoint fits any number of them. They share Muon's
arithmetic, which is the costly part.
"""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from clanker.recipe.schema import Optimizer as Settings
from clanker.training.ranks import Ranks

ADAM_EPSILON = 1e-10
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_NUMBERS = 1 << 25  # per rank and call, which bounds the memory of the temporaries


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x.mT if tall else x


def muon_scale(rows: int, columns: int) -> float:
    return max(1, rows / columns) ** 0.5


class Optimizer:
    def __init__(
        self, network: torch.nn.Module, settings: Settings, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        self._settings, self._ranks, self._dtype = settings, ranks, dtype
        self._weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        self._muon: dict[torch.Size, list[str]] = defaultdict(list)
        self._adamw: dict[tuple[float, float], list[str]] = defaultdict(list)
        self.state: dict[str, Tensor] = {}
        self.rates: dict[str, tuple[float, float]] = {}  # each weight's learning rate and decay
        for name, weight in self._weights.items():
            is_matrix = weight.ndim == 2 and name.startswith(("layers", "fc."))
            if is_matrix:
                self.rates[name] = settings.matrix_lr, settings.weight_decay
            elif weight.ndim == 1:
                self.rates[name] = settings.norm_lr, 0.0
            else:  # a tied embedding moves at the head's pace
                lr = settings.head_lr if weight is network.head else settings.embedding_lr
                self.rates[name] = lr, 0.0
            self.state[f"{name}.momentum"] = torch.zeros_like(weight)
            if is_matrix and settings.kind == "muon":
                self._muon[weight.shape].append(name)
            else:
                self.state[f"{name}.variance"] = torch.zeros_like(weight)
                self._adamw[self.rates[name]].append(name)

    @torch.no_grad()
    def step(self, lr_scale: float, updates_before: int) -> None:
        """Apply one update. Overwrites the gradients."""
        for (lr, weight_decay), names in self._adamw.items():
            self._step_adamw(names, lr * lr_scale, weight_decay, updates_before)
        for shape, names in self._muon.items():
            count = max(_STACK_NUMBERS // shape.numel(), 1) * self._ranks.count
            for start in range(0, len(names), count):
                self._step_muon(names[start : start + count], self._settings.matrix_lr * lr_scale)

    def _parts(self, names: list[str]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        weights: list[Tensor] = [self._weights[name] for name in names]
        grads = [weight.grad for weight in weights if weight.grad is not None]
        return weights, grads, [self.state[f"{name}.momentum"] for name in names]

    def _step_adamw(self, names: list[str], lr: float, weight_decay: float, before: int) -> None:
        weights, grads, momenta = self._parts(names)
        counts = torch.full((len(names),), float(before), device=weights[0].device)
        adamw(
            weights,
            grads,
            momenta,
            [self.state[f"{name}.variance"] for name in names],
            [],
            list(counts.unbind()),
            fused=True,
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=ADAM_EPSILON,
            maximize=False,
        )

    def _step_muon(self, names: list[str], lr: float) -> None:
        weights, grads, momenta = self._parts(names)
        torch._foreach_lerp_(momenta, grads, 1 - self._settings.momentum)
        torch._foreach_lerp_(grads, momenta, self._settings.momentum)  # Nesterov
        rows, columns = weights[0].shape
        if self._settings.weight_decay:
            torch._foreach_mul_(weights, 1 - lr * self._settings.weight_decay)
        for weight, update in zip(weights, self._updates(grads), strict=False):
            weight.add_(update, alpha=-lr * muon_scale(rows, columns))

    def _updates(self, grads: list[Tensor]) -> Tensor:
        each = math.ceil(len(grads) / self._ranks.count)
        first = self._ranks.rank * each
        mine = torch.stack([grads[min(first + i, len(grads) - 1)] for i in range(each)])
        updates = orthogonalize(mine, self._dtype)
        if self._ranks.count == 1:
            return updates
        gathered = updates.new_empty(self._ranks.count * each, *updates.shape[1:])
        dist.all_gather(list(gathered.split(each)), updates.contiguous())
        return gathered
