"""What run.json and a checkpoint's manifest.json say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from clanker.data.folder import DataMeta
from clanker.recipe.budget import Budget, BudgetSchedule, Counters
from clanker.recipe.objectives import ObjectiveName
from clanker.serialization.manifest import FileRecord
from clanker.serialization.tables import Table

RUN_FORMAT = 1
MOST_RETRIES = 3  # after a divergence


@dataclass(frozen=True)
class MirrorTarget:
    repo: str
    store: Literal["repo", "bucket"] = "repo"
    data: bool = False  # whether the tokens travel too


@dataclass(frozen=True)
class Parent:
    """The model that a run started from, as it was then."""

    context: int
    sha256: str  # of its weight files' digests
    revision: str | None = None  # on the Hub
    license: str | None = None
    generation: Table | None = None  # its stop ids and sampling, as `transformers` has them
    any_architecture: bool | None = None  # whether `transformers` runs it, as for a drafter
    run_id: str | None = None  # if it is a model of ours


@dataclass(frozen=True)
class RunRecord:
    """A run's identity. Only the budgets, the mirror and the data's place ever change."""

    id: str
    name: str
    data: DataMeta
    data_dir: str  # where the data was last seen
    budget: Budget
    mirror: MirrorTarget | None = None
    init_from: str | None = None
    parent: Parent | None = None  # what `init_from` named
    max_dollars: float | None = None
    start_id: int | None = None  # the token that its prompts begin with


@dataclass(frozen=True)
class Lineage:
    """A checkpoint's place in its run's history.

    Steps cannot order checkpoints, because a raised budget goes back to the step before the decay.
    So saves are numbered, and each session notes the number of its first save.
    """

    serial: int = 0
    sessions: tuple[tuple[str, int], ...] = ()

    def next(self, session_id: str) -> "Lineage":
        serial = self.serial + 1
        if self.sessions and self.sessions[-1][0] == session_id:
            return Lineage(serial, self.sessions)
        return Lineage(serial, (*self.sessions, (session_id, serial)))

    def descends_from(self, other: "Lineage") -> bool:
        """True for `other` itself too."""
        shared = tuple(entry for entry in self.sessions if entry[1] <= other.serial)
        return other.serial <= self.serial and shared == other.sessions

    def has_forked_from(self, other: "Lineage") -> bool:
        return not (self.descends_from(other) or other.descends_from(self))


@dataclass(frozen=True)
class ScoredBatch:
    """A step's batch, by the counters that draw it, and the loss that it had."""

    step: int
    first_row: int
    loss: float


@dataclass(frozen=True)
class LossHistory:
    """What run_control/health.py knows of the training losses of the current stage."""

    stage: int
    ceiling: float
    losses: tuple[float, ...]  # the latest that it trusts
    strikes: int = 0
    suspects: tuple[float, ...] = ()  # the losses since the first strike
    suspect_since: int | None = None  # the step of that strike
    anchor: ScoredBatch | None = None  # of the stage's first steps, the one with the lowest loss


@dataclass(frozen=True)
class Rollback:
    """A divergence, and the checkpoint that the run went back to."""

    at_step: int
    to_step: int
    loss: float
    usual_loss: float

    def __str__(self) -> str:
        return (
            f"The loss diverged at step {self.at_step}, from about {self.usual_loss:.3g} to "
            f"{self.loss:.3g}, and the run was rolled back to step {self.to_step}"
        )


@dataclass(frozen=True)
class CheckpointRecord:
    run: RunRecord
    lineage: Lineage
    counters: Counters
    pace: BudgetSchedule
    objective: ObjectiveName  # of the last step taken
    pre_decay: bool  # a raised budget goes on from here
    weights_sha256: str
    files: dict[str, FileRecord]
    val_nelbo: float | None = None  # only on the best model's copy
    validation_due: bool = False  # of these weights. The next session does it if this one did not
    loss_history: LossHistory | None = None
    rollbacks: tuple[Rollback, ...] = ()  # each has halved the learning rate

    @property
    def id(self) -> str:
        """Unique among all the checkpoints of a run, on whichever machine they were written."""
        return f"{self.lineage.serial:06d}-{self.lineage.sessions[-1][0]}"

    @property
    def progress(self) -> float:
        return self.pace.progress(self.counters)

    @property
    def is_suspect(self) -> bool:
        """Whether the loss was too high when this was saved, as when a divergence begins."""
        return self.loss_history is not None and self.loss_history.strikes > 0

    @property
    def has_given_up(self) -> bool:
        """Whether the run diverged too often to go on. These are its last good weights."""
        return len(self.rollbacks) > MOST_RETRIES

    def has_rolled_back(self, older: "CheckpointRecord") -> bool:
        """Whether a rollback has since replaced `older`, or gone back to before it."""
        later = self.rollbacks[len(older.rollbacks) :]
        return any(rollback.to_step <= older.counters.step for rollback in later)


def is_finished(newest: CheckpointRecord | None, budget: Budget | None = None) -> bool:
    """Whether a run with this newest checkpoint has ended, and `budget` asks for no more."""
    return newest is not None and newest.pace.is_finished(newest.counters, budget)


def newest_first(records: Iterable[CheckpointRecord]) -> list[CheckpointRecord]:
    return sorted(records, key=lambda record: -record.lineage.serial)
