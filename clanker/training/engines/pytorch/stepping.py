"""What every engine on PyTorch does alike: its state, and an update from its gradients.

The host waits for the device once a step. A step that is not finite changes nothing on any rank,
since they all judge the same summed gradient.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from clanker.devices import kernel_choice
from clanker.devices.kernel_choice import tf32_products
from clanker.model import Batch, Kernels
from clanker.recipe.schema import Recipe, StepShape
from clanker.training.engines.base import Outcome
from clanker.training.engines.pytorch.optimizer import Optimizer
from clanker.training.engines.pytorch.state import TrainingState
from clanker.training.ranks import Ranks

_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_GROWS_AFTER = 200


class SteppingEngine(ABC):
    def __init__(
        self, trained: torch.nn.Module, recipe: Recipe, kernels: Kernels, ranks: Ranks
    ) -> None:
        self.kernels, self._recipe, self._ranks = kernels, recipe, ranks
        self._trainable = [weight for weight in trained.parameters() if weight.requires_grad]
        self.device = self._trainable[0].device
        muon_dtype = kernels.dtype if kernels.dtype.itemsize == 2 else self._trainable[0].dtype
        self.optimizer = Optimizer(trained, recipe.optimizer, ranks, muon_dtype)
        self._loss_scale = _FIRST_LOSS_SCALE if kernels.dtype == torch.float16 else 1.0
        self._host_copy: TrainingState | None = None
        for weight in self._trainable:  # from the start, so that a rehearsal meets the peak
            weight.grad = torch.zeros_like(weight)

    @abstractmethod
    def state(self) -> TrainingState: ...

    @abstractmethod
    def _gradients(self, batch: Batch, shape: StepShape) -> Tensor:
        """Fill in the whole step's gradients, and return this rank's part of its loss."""

    @property
    def hardware(self) -> str:
        return kernel_choice.hardware_name(self.device)

    @property
    def is_compiled(self) -> bool:
        return self.kernels.compiler is not None

    def peak_memory_bytes(self) -> int:
        return kernel_choice.peak_memory_bytes(self.device)

    def snapshot(self) -> TrainingState:
        copy = self.host_copy()
        self.state().copy_to(copy)
        return copy

    def host_copy(self) -> TrainingState:
        """The buffers that every snapshot reuses."""
        self._host_copy = self._host_copy or self.state().empty_on_host()
        return self._host_copy

    def step(self, batch: Batch, shape: StepShape, lr_scale: float, updates_before: int) -> Outcome:
        scale = self._loss_scale
        while True:
            loss = self._gradients(batch.scaled(scale), shape)
            grads = [weight.grad for weight in self._trainable if weight.grad is not None]
            norm = torch.nn.utils.get_total_norm(grads)
            outcome = Outcome(*(torch.stack([loss, norm]) / scale).tolist())
            if not outcome.skipped or scale <= 1:
                break
            scale /= 4  # fp16 overflowed: the same step again, so that nothing is skipped for it
        if outcome.skipped:
            return outcome
        factor = min(1.0, self._recipe.optimizer.clip_norm / (outcome.grad_norm + 1e-12)) / scale
        if factor != 1:
            torch._foreach_mul_(grads, factor)
        with tf32_products(self.device):
            self.optimizer.step(lr_scale, updates_before)
        if self.kernels.dtype == torch.float16:
            self._loss_scale = scale * (1 if (updates_before + 1) % _LOSS_SCALE_GROWS_AFTER else 2)
        return outcome

    def loss(self, batch: Batch, shape: StepShape) -> float:
        return float(self._gradients(batch, shape))


def device_of(device_type: str, ranks: Ranks) -> torch.device:
    return torch.device(f"cuda:{ranks.local_rank}" if device_type == "cuda" else device_type)
