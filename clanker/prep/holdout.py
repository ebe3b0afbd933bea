"""The validation split. It is known by content, so no copy of its text reaches training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clanker.data.messages import Conversation
from clanker.prep.formats.text import last_break
from clanker.prep.sources import Document

_SHARE = 0.05
_MAX_CHARS = 8_000_000


def digest(document: Document) -> str:
    content = document.tobytes() if isinstance(document, np.ndarray) else str(document).encode()
    return f"{len(document)}-{hashlib.sha256(content).hexdigest()[:24]}"


@dataclass(frozen=True)
class Holdout:
    """The documents that validation draws on, by digest."""

    kept: dict[str, int] = field(default_factory=dict)  # how much of each one's start is trained on
    resumes: dict[str, int] = field(default_factory=dict)  # where its training text begins again

    @classmethod
    def of(cls, documents: Sequence[Document]) -> "Holdout":
        return cls({digest(document): 0 for document in documents})

    def lengths(self) -> set[int]:
        """The lengths of those documents. One of another length need not be hashed."""
        return {int(key.partition("-")[0]) for key in self.kept}

    def training_parts(self, document: Document) -> list[Document]:
        """The document itself, nothing, or what lies before and after its validation text."""
        key = digest(document)
        if key not in self.kept:
            return [document]
        if isinstance(document, Conversation):
            return []
        parts = document[: self.kept[key]], document[self.resumes.get(key, len(document)) :]
        return [part for part in parts if len(part)]


def hold_out(sample: Sequence[Document], *, from_end: bool) -> tuple[list[Document], Holdout]:
    """Choose validation documents by their hashes.

    Whole documents are preferred. Where they are too few and too long, as a single book is, the
    middle of one is taken: its ends may be a licence or an index. Version 0.1 took it `from_end`.
    """
    by_hash = sorted({digest(d): d for d in sample}.items(), key=lambda pair: pair[0][-24:])
    target = room = int(min(_SHARE * sum(len(d) for _, d in by_hash), _MAX_CHARS))
    chosen, too_long = [], []
    for _, document in by_hash:
        if len(document) <= room:
            chosen.append(document)
            room -= len(document)
        else:
            too_long.append(document)
    if room <= target / 2 or not too_long or not room:
        return chosen, Holdout.of(chosen)
    shortest, longest = min(too_long, key=len), max(too_long, key=len)
    if isinstance(longest, Conversation) or (len(too_long) > 2 and len(shortest) <= 5 * target):
        return [*chosen, shortest], Holdout.of([*chosen, shortest])
    stop = len(longest) if from_end else _cut_before(longest, (len(longest) + room) // 2, room // 2)
    start = _cut_before(longest, max(stop - room, 1), room)
    chosen.append(longest[start:stop])
    key = digest(longest)
    return chosen, Holdout({**Holdout.of(chosen).kept, key: start}, {} if from_end else {key: stop})


def _cut_before(document: str | np.ndarray, place: int, reach: int) -> int:
    """Text is cut at a break, if there is one within `reach` before `place`."""
    return (
        last_break(document, max(place - reach, 1), place) if isinstance(document, str) else place
    )
