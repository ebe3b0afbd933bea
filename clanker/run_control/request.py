"""What a command asks for, and what is known of the run before its data is there."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from clanker.data.folder import DataFolder
from clanker.devices.gpu_specs import Card, card_named
from clanker.devices.probe import Gpus
from clanker.hub_mirror.history import History
from clanker.model_loading.files import ModelFiles
from clanker.recipe.budget import Budget
from clanker.recipe.schema import Recipe
from clanker.run_control.options import TrainOptions
from clanker.run_folder.run import RunFolder

PREP_PRICE_VARIABLE = "_CLANKER_PREP_DOLLARS_PER_HOUR"  # of a machine that prepares for another


@dataclass(frozen=True)
class RunPlan:
    recipe: Recipe
    budget: Budget
    history: History
    source: ModelFiles | None  # what --init-from names, until there is a checkpoint


@dataclass(frozen=True)
class DataEstimate:
    vocab_size: int
    train_tokens: int  # at most
    new_bytes: float = 0  # still to be written to the run's disk


class DataSource(Protocol):
    """Where a run's tokens come from: a given folder, or a launcher's folder of data folders."""

    def estimate(self, plan: RunPlan) -> DataEstimate:
        """Refuse data that cannot be the run's, and size the rest up. Nothing is prepared."""

    def get(self, plan: RunPlan, deadline: float) -> DataFolder:
        """Find, download or prepare the data. This may take hours."""


@dataclass(frozen=True)
class SessionRequest:
    options: TrainOptions
    folder: RunFolder
    data: DataSource
    gpus: Gpus
    deadline: float  # the end of the time box, in Unix seconds
    name: str | None = None  # from --run. A mirror's run must have this name
    data_dir: Path | None = None  # where this node has the data, if not where rank 0 has it
    card: Card | None = None  # a launcher prints the plan for this card
    prepare_only: bool = False
    max_dollars: float | None = None
    started: float = field(default_factory=time.time)  # the command, from which time is paid for

    @property
    def is_for_another_machine(self) -> bool:
        """Whether the card and the price are those of the machine that will train."""
        return self.prepare_only and self.card is not None

    def dollars_per_hour(self, ranks: int) -> float | None:
        """This machine's price: as stated, or else its GPUs' list price."""
        if self.is_for_another_machine:
            return float(os.environ.get(PREP_PRICE_VARIABLE) or 0) or None
        card = card_named(self.gpus.name)
        list_price = card.dollars_per_hour * ranks if card else None
        return self.options.session.dollars_per_hour or list_price
