"""What a model is asked to write: given tokens, gaps among them, and when to stop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clanker.model import Shaper


@dataclass(frozen=True)
class Healing:
    """Token healing: a prompt's trailing spaces are left to the first new token."""

    text: str
    ruled_out: frozenset[int]  # the ids that do not begin with them


@dataclass(frozen=True)
class Lengths:
    """A gap whose length, in tokens, the model chooses."""

    shortest: int
    longest: int


@dataclass(frozen=True)
class Doubt:
    """Asks that the least likely of a text's words be written again."""

    words: tuple[tuple[int, int], ...]  # where each starts and stops among the tokens
    count: int


Part = Sequence[int] | int | Lengths  # given ids, or a gap


@dataclass(frozen=True)
class Request:
    parts: Sequence[Part]
    stop_ids: frozenset[int] = frozenset()  # none, for a text whose gaps are filled
    stop_texts: tuple[str, ...] = ()
    number: int = 0  # among the samples of one prompt; each has its own draws
    healing: Healing | None = None
    hidden: int = 0  # tokens before the user's own text: 1 for a start token that we added
    suffix_tokens: int = 0  # given ones at the end, which are no part of the new text
    doubt: Doubt | None = None
    allowed_ids: frozenset[int] = frozenset()  # markers that it may write, as for a tool call
    make_shaper: Callable[[], Shaper] | None = None
    min_p: float = 0.0

    @property
    def length(self) -> int:
        """With each open gap at its longest."""
        return sum(map(length_of, self.parts))

    @property
    def given_tokens(self) -> int:
        return sum(len(part) for part in self.parts if not isinstance(part, int | Lengths))


def length_of(part: Part) -> int:
    if isinstance(part, Lengths):
        return part.longest
    return part if isinstance(part, int) else len(part)
