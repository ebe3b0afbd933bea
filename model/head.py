"""The output head's cross-entropy, a chunk of positions at a time.

No full logits tensor ever exists: each chunk's gradient is taken as soon as its logits are. The
mask token and the vocabulary's padding are kept out of the softmax.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import Kernels

_GPU_CHUNK_ROWS = 2048
_CPU_CHUNK_ROWS = 512
_VOCAB_MULTIPLE = 64  # tensor cores want aligned rows


def chunk_rows(device: torch.device) -> int:
    return _CPU_CHUNK_ROWS if device.type == "cpu" else _GPU_CHUNK_ROWS


@dataclass(frozen=True)
class Teacher:
    """Other states, whose predictions make up a share of each position's target."""

    hidden: Tensor  # [positions, d_model]
    shares: Tensor  # [positions]


def weighted_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    mask_id: int,
    kernels: Kernels,
    teacher: Teacher | None = None,
) -> Tensor:
    """The sum of `weights` times the cross-entropies of `hidden` [positions, d_model]."""
    # Compiled code takes whole chunks only, so that the mask count changes no shape.
    if kernels.compiler is not None:
        missing = -len(hidden) % chunk_rows(hidden.device)
        hidden = F.pad(hidden, (0, 0, 0, missing))
        targets = F.pad(targets, (0, missing), value=int(mask_id == 0))
        weights = F.pad(weights, (0, missing))
        teacher = teacher and Teacher(
            F.pad(teacher.hidden, (0, 0, 0, missing)), F.pad(teacher.shares, (0, missing))
        )
    hidden = hidden.to(kernels.dtype)
    return _WeightedLoss.apply(hidden, head, targets, weights, mask_id, kernels, teacher)


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        mask_id: int,
        kernels: Kernels,
        teacher: Teacher | None,
    ) -> Tensor:
        vocab_size = len(head)
        matrix = head.to(kernels.dtype)
        if missing := -vocab_size % _VOCAB_MULTIPLE:
            matrix = F.pad(matrix, (0, 0, 0, missing))
        weights = weights.to(head.dtype)
        loss = head.new_zeros(())
        grad_hidden = torch.empty_like(hidden)
        grad_head = head.new_zeros(matrix.shape) if ctx.needs_input_grad[1] else None
        score = _score_in_place if kernels.compiler is None else kernels.fuse(_score)
        step = chunk_rows(hidden.device)
        spare = hidden.new_empty(min(step, len(hidden)), len(matrix))  # fresh pages are slow

        def logits_of(states: Tensor, out: Tensor | None) -> Tensor:
            logits = torch.mm(states, matrix.T, out=out)
            logits[:, mask_id].fill_(-torch.inf)
            logits[:, vocab_size:].fill_(-torch.inf)
            return logits

        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = logits_of(hidden[rows], spare[: len(hidden[rows])])
            if teacher is None:
                chunk_loss, grad_logits = score(logits, targets[rows], weights[rows])
            else:
                teacher_logits = logits_of(teacher.hidden[rows].to(kernels.dtype), None)
                chunk_loss, grad_logits = kernels.fuse(_score_distilled)(
                    logits, targets[rows], weights[rows], teacher_logits, teacher.shares[rows]
                )
            loss += chunk_loss
            grad_hidden[rows] = grad_logits @ matrix
            if grad_head is not None:
                _add_weight_gradient(grad_head, grad_logits, hidden[rows])
            del logits, grad_logits  # before the next chunk's are made
        ctx.save_for_backward(grad_hidden, None if grad_head is None else grad_head[:vocab_size])
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_head = ctx.saved_tensors
        if grad_head is not None:
            grad_head.mul_(grad_loss)
        return grad_hidden.mul_(grad_loss), grad_head, None, None, None, None, None


def _add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Add a linear map's weight gradient to `total`, in place. `total` may be of a wider type."""
    if total.dtype == x.dtype:
        total.addmm_(grad.T, x)
    else:
        total.add_(grad.T @ x)


def _score(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's weighted loss and its gradient, in the form that a compiler fuses."""
    wide = logits.to(weights.dtype)
    normalizer = wide.logsumexp(dim=1, keepdim=True)
    losses = normalizer - wide.gather(1, targets[:, None])
    is_target = torch.arange(wide.shape[1], device=wide.device) == targets[:, None]
    grad = ((wide - normalizer).exp() - is_target.to(wide.dtype)) * weights[:, None]
    return (losses[:, 0] * weights).sum(), grad.to(logits.dtype)


def _score_in_place(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The same as `_score`, in the fewest passes over memory when nothing is fused."""
    wide, index = logits.to(weights.dtype), targets[:, None]
    chosen = torch.log_softmax(wide, dim=1, out=wide).gather(1, index)
    wide.exp_().mul_(weights[:, None]).scatter_add_(1, index, -weights[:, None])
    return -(chosen[:, 0] * weights).sum(), wide.to(logits.dtype)


def _score_distilled(
    logits: Tensor, targets: Tensor, weights: Tensor, teacher_logits: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """As `_score`, against a mixture of the teacher's distribution and the true token."""
    shares = shares.to(weights.dtype)[:, None]
    wanted = teacher_logits.softmax(dim=1, dtype=weights.dtype).mul_(shares)
    wanted.scatter_add_(1, targets[:, None], 1 - shares)
    # A ruled-out token has a probability of 0 in both, and 0 times -inf must count as 0.
    predicted = logits.log_softmax(dim=1, dtype=weights.dtype).clamp_(min=-1e4)
    losses = -torch.linalg.vecdot(wanted, predicted)
    grad = predicted.exp_().sub_(wanted).mul_(weights[:, None])
    return (losses * weights).sum(), grad.to(logits.dtype)
