"""scores.jsonl: what `clanker eval --tasks` measured, for each set of weights.

Its lines are `scores` events, and reach the mirror with the metrics.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from clanker.console.log import counted
from clanker.errors import UsageError
from clanker.run_folder.metrics import Event, encode_event, of_kind
from clanker.run_folder.run import SCORES_FILE, RunFolder
from clanker.serialization.tables import from_table, to_table

SHARES = ("acc_norm", "acc", "exact_match")  # metrics from 0 to 1, the preferred one first


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str
    value: float
    examples: int
    stderr: float | None = None
    chance: float | None = None  # of a guess among the choices
    shots: int = 0
    chat: bool = False
    is_partial: bool = False  # whether --limit left examples out

    @property
    def label(self) -> str:
        """The task, and whatever else makes it another measurement."""
        notes = [f"{self.shots}-shot"] if self.shots else []
        if self.chat:
            notes.append("chat")
        if self.is_partial:
            notes.append(f"first {self.examples:,}")
        return f"{self.task} ({', '.join(notes)})" if notes else self.task

    def shown(self, number: float, sign: str = "") -> str:
        """A share is shown in percent."""
        is_share = self.metric.partition(",")[0] in SHARES
        return f"{100 * number:{sign}.1f}" if is_share else f"{number:{sign}.4g}"

    @property
    def in_short(self) -> str:
        error = "" if self.stderr is None else f" ± {self.shown(self.stderr)}"
        chance = "" if self.chance is None else f" (chance {self.shown(self.chance)})"
        return f"{self.shown(self.value)}{error}{chance}"

    @property
    def in_words(self) -> str:
        return f"{self.metric} {self.in_short}, on {counted(self.examples, 'example')}"


def record_scores(folder: RunFolder, weights_sha256: str, scores: Sequence[TaskScore]) -> None:
    """They belong to weights and not to a step, so a rollback drops none."""
    event = {"event": "scores", "step": 0, "time": time.time(), "weights_sha256": weights_sha256}
    with (folder.path / SCORES_FILE).open("ab") as file:
        file.write(encode_event({**event, "scores": to_table(list(scores))}))


def scores_in(events: Sequence[Event], weights_sha256: str | None) -> tuple[TaskScore, ...]:
    """The newest of each measurement of these weights."""
    newest = {}
    for event in sorted(of_kind(events, "scores"), key=lambda each: each["time"]):
        for table in event["scores"] if event["weights_sha256"] == weights_sha256 else ():
            with suppress(UsageError):  # it can be measured again
                score = from_table(TaskScore, table, SCORES_FILE)
                newest[score.label] = score
    return tuple(newest.values())
