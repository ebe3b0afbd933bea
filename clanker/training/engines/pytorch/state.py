"""The tensors that training changes. A frozen weight is not among them, so it is never saved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from clanker.run_folder.checkpoint import OPTIMIZER_PREFIX, WEIGHTS_PREFIX, Checkpoint
from clanker.run_folder.tensors import (
    Tensors,
    load_into,
    read_tensors,
    sha256_of_tensors,
    write_tensors,
)
from clanker.training.engines.pytorch.pinned import empty_on_host


@dataclass(frozen=True)
class TrainingState:
    """The live tensors, or a `Snapshot` of them. Their counters are in the manifest."""

    weights: Tensors
    optimizer: Tensors

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.weights.items()
        yield from self.optimizer.items()

    def first_not_finite(self) -> str | None:
        for name, tensor in self:
            if not all(math.isfinite(extreme) for extreme in tensor.aminmax()):
                return name
        return None

    def weights_sha256(self) -> str:
        return sha256_of_tensors(self.weights)

    def empty_on_host(self) -> "TrainingState":
        """Buffers for a copy, which are pinned if the state lies on a GPU."""
        buffers = iter(empty_on_host([tensor for _, tensor in self]))
        weights = {name: next(buffers) for name in self.weights}
        return TrainingState(weights, {name: next(buffers) for name in self.optimizer})

    def copy_to(self, other: "TrainingState") -> None:
        """Returns once every tensor has arrived."""
        for (_, source), (_, target) in zip(self, other, strict=True):
            target.copy_(source, non_blocking=True)
        for device in {tensor.device for _, tensor in self if tensor.is_cuda}:
            torch.cuda.synchronize(device)

    def write(self, folder: Path) -> list[str]:
        names = write_tensors(folder, WEIGHTS_PREFIX, self.weights)
        return names + write_tensors(folder, OPTIMIZER_PREFIX, self.optimizer)

    def restore(self, checkpoint: Checkpoint) -> None:
        for targets, prefix in ((self.weights, WEIGHTS_PREFIX), (self.optimizer, OPTIMIZER_PREFIX)):
            load_into(targets, read_tensors(checkpoint.tensor_files(prefix)), checkpoint.path)
