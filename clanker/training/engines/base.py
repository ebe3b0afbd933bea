"""An engine holds the weights and the optimizer's state on its devices, and computes with them.

The loop, the saver and validation know only these protocols. A `Batch` is a whole step's, on the
host, and each rank's engine takes its own share of it. Validation's samples come from torch's
`Runner`, so another engine has them only while a `Network` holds its weights.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from clanker.model import Batch, Runner
from clanker.model_loading.files import ModelFiles
from clanker.recipe.memory import MicroBatching
from clanker.recipe.schema import StepShape
from clanker.run_folder.checkpoint import Checkpoint


@dataclass(frozen=True)
class Outcome:
    loss: float  # this rank's part of it
    grad_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Snapshot(Protocol):
    """The trainable weights and the optimizer's state, in host memory."""

    def first_not_finite(self) -> str | None:
        """The name of a tensor that holds a NaN or an infinity."""

    def weights_sha256(self) -> str: ...

    def write(self, folder: Path) -> list[str]:
        """Write a checkpoint's safetensors files, and return their names."""


class Engine(Protocol):
    @property
    def hardware(self) -> str: ...
    @property
    def is_compiled(self) -> bool: ...
    @property
    def fallbacks(self) -> dict[str, str]:
        """Each slower path that this session has taken, in any of its stages so far, and why."""

    def peak_memory_bytes(self) -> int: ...

    def load(self, checkpoint: Checkpoint | None, parent: ModelFiles | None) -> None:
        """Take the checkpoint's state, or else step 0's. `parent` has the weights it lacks."""

    def synchronize(self) -> None:
        """Give every rank the state of rank 0."""

    def snapshot(self) -> Snapshot:
        """A copy of the state, which the next snapshot may overwrite."""

    def rehearse(self, batch: Batch, shape: StepShape) -> MicroBatching:
        """Try a micro-batch that takes the most memory, with no update and no other rank."""

    def step(self, batch: Batch, shape: StepShape, lr_scale: float, updates_before: int) -> Outcome:
        """One update. If the gradient is not finite, nothing changes on any rank."""

    def loss(self, batch: Batch, shape: StepShape) -> float:
        """This rank's part of a step's loss, with no update."""

    def sharpen(self, factor: float) -> None:
        """Multiply every attention logit, in the weights."""


class LanguageModelEngine(Engine, Protocol):
    """What validation also needs of a language model's engine. A drafter has its own validation."""

    def validate(self, batch: Batch) -> np.ndarray:
        """The cross-entropy at each scored position, and 0 where it is another rank's share."""

    def runner(self) -> Runner | None:
        """Decodes with the present weights, for validation's samples. None if it cannot now."""
