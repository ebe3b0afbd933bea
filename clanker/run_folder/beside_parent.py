"""A finished run beside its parent: what it gained on its own data, and lost on general text.

The parent is scored before step 1, in a `parent` event, and the run in its last validation.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from clanker.run_folder.metrics import Event, of_kind
from clanker.serialization.tables import Table

_MUCH_NATS = 0.1  # a tenth more perplexity
_MANY_QUESTIONS = 0.25  # of those asked


@dataclass(frozen=True)
class Change:
    """In nats per token, on the same text."""

    parent: float
    run: float
    stderr: float | None = None  # of their difference

    @classmethod
    def between(cls, parent: Table, run: Table) -> "Change":
        pairs = zip(parent["groups"], run["groups"], strict=False)
        parts = [after - before for before, after in pairs]
        stderr = statistics.stdev(parts) / math.sqrt(len(parts)) if len(parts) > 1 else None
        return cls(parent["loss"], run["loss"], stderr)

    @property
    def rise(self) -> float:
        return self.run - self.parent

    def __str__(self) -> str:
        error = "" if self.stderr is None else f" ± {self.stderr:.3f}"
        return f"from {self.parent:.3f} to {self.run:.3f} ({self.rise:+.3f}{error})"


@dataclass(frozen=True)
class RightAnswers:
    """To general questions, through the chat template."""

    parent: int
    run: int
    asked: int

    def __str__(self) -> str:
        text = (
            f"Of {self.asked} general questions it answers {self.run} rightly, and its parent "
            f"{self.parent}."
        )
        if self.parent - self.run >= _MANY_QUESTIONS * self.asked:
            text += (
                " So it has forgotten much of how to answer. Add ordinary conversations to the "
                "--source, such as the parent's own from `clanker sample --chat --json`."
            )
        return text


@dataclass(frozen=True)
class BesideParent:
    validation: Change
    general: Change
    is_alike: bool = True  # whether both are exact losses, or both are bounds
    answers: RightAnswers | None = None

    @property
    def has_forgotten(self) -> bool:
        return self.general.rise > max(_MUCH_NATS, 2 * (self.general.stderr or 0))

    def __str__(self) -> str:
        text = (
            f"From its parent to this model, the loss went {self.validation} on its validation "
            f"data, and {self.general} on general text, in nats per token. Lower is better."
        )
        if not self.is_alike:
            text += " One of the two is scored by a bound, which lies above its exact loss."
        if self.has_forgotten:
            text += (
                f" It {'has' if self.is_alike else 'may have'} forgotten much: its perplexity on "
                f"general text is {math.exp(min(self.general.rise, 50)):,.2f} times its parent's. "
                "Fewer --epochs, a lower --lr-scale or a --source of general text would keep more."
            )
        return text if self.answers is None else f"{text} {self.answers}"


def beside_parent_in(events: Sequence[Event], step: int) -> BesideParent | None:
    """None unless the parent was scored, and the run at that step."""
    parents = [event["scores"] for event in of_kind(events, "parent")]
    finals = [
        e["scores"] for e in of_kind(events, "validation") if "scores" in e and e["step"] == step
    ]
    return beside(parents[-1], finals[-1]) if parents and finals else None


def beside(parent: Table, run: Table) -> BesideParent:
    changes = (Change.between(parent[text], run[text]) for text in ("validation", "general"))
    before, after, answers = parent.get("questions"), run.get("questions"), None
    if before and after and any(before + after):
        answers = RightAnswers(sum(before), sum(after), len(after))
    is_alike = parent["is_exact"] == run["is_exact"]
    return BesideParent(next(changes), next(changes), is_alike, answers)
