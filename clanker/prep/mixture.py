"""The documents of several sources as one stream, whose place can be saved and found again."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from clanker.data.stored_options import StoredOptions
from clanker.prep.file_scan import FileScan
from clanker.prep.sources import Document, Source

_SHARE_TO_JUDGE_BY = 0.02  # of a part, before its length in characters is extrapolated


@dataclass(frozen=True)
class SourcePosition:
    """How far a source has been read."""

    part: int = 0
    documents: int = 0  # within that part
    chars: int = 0  # over all parts
    skipped: dict[str, int] = field(default_factory=dict)  # in the parts before


class _Cursor:
    def __init__(self, source: Source, options: StoredOptions, place: SourcePosition) -> None:
        self.source, self._options = source, options
        self.part, self._taken, self.chars = place.part, place.documents, place.chars
        self._skipped = Counter(place.skipped)
        self._part_chars = 0
        self._scan = FileScan("", options)
        self.documents = self._read()

    def _read(self) -> Iterator[Document]:
        while self.part < len(self.source.names):
            self._scan = FileScan(self.source.names[self.part], self._options)
            documents = self.source.documents(self.part, self._scan)
            self._part_chars = sum(map(len, itertools.islice(documents, self._taken)))
            for document in documents:
                self._taken += 1
                self._part_chars += len(document)
                self.chars += len(document)
                yield document
            self.source.release(self.part)
            self._skipped += self._scan.skipped
            self._scan = FileScan("", self._options)
            self.part, self._taken = self.part + 1, 0

    def place(self) -> SourcePosition:
        return SourcePosition(self.part, self._taken, self.chars, dict(self._skipped))

    def skipped(self) -> Counter[str]:
        return self._skipped + self._scan.skipped

    def bytes_read(self) -> float:
        sizes = self.source.sizes_bytes
        current = sum(sizes[self.part : self.part + 1])
        return sum(sizes[: self.part]) + current * self._scan.share_read()

    def look_ahead(self, wanted_chars: float) -> None:
        share = self._scan.share_read()
        if share > _SHARE_TO_JUDGE_BY and wanted_chars > self._part_chars * (1 / share - 1):
            self.source.prefetch(self.part + 1)


class Mixture:
    """With weights, it ends when any source does, so that the shares hold. Without, all is read."""

    def __init__(
        self,
        sources: Sequence[Source],
        options: StoredOptions,
        places: Sequence[SourcePosition] = (),
    ) -> None:
        starts = places or [SourcePosition()] * len(sources)
        self._cursors = [_Cursor(s, options, p) for s, p in zip(sources, starts, strict=True)]
        self._weighted = bool(options.weight)
        self._weights = dict(zip(self._cursors, options.weight or [1] * len(sources), strict=True))
        self.ran_out: str | None = None

    def __iter__(self) -> Iterator[Document]:
        while self._weights:
            cursor = min(self._weights, key=lambda each: each.chars / self._weights[each])
            document = next(cursor.documents, None)
            if document is not None:
                yield document
            elif self._weighted and len(self._cursors) > 1:
                self.ran_out = cursor.source.spec
                return
            else:
                del self._weights[cursor]

    def places(self) -> tuple[SourcePosition, ...]:
        return tuple(cursor.place() for cursor in self._cursors)

    def skipped(self) -> Counter[str]:
        return sum((cursor.skipped() for cursor in self._cursors), Counter())

    def share_read(self) -> float:
        total = sum(sum(cursor.source.sizes_bytes) for cursor in self._cursors)
        return sum(cursor.bytes_read() for cursor in self._cursors) / max(total, 1)

    def look_ahead(self, wanted_chars: float) -> None:
        """Let each source fetch its next part, if this many more characters will reach it."""
        for cursor, weight in self._weights.items():
            cursor.look_ahead(wanted_chars * weight / sum(self._weights.values()))


def sample(sources: Sequence[Source], options: StoredOptions, chars: int) -> list[Document]:
    """Documents of about `chars` characters in all. A local source gives some of each file."""
    shares = options.weight or [max(sum(source.sizes_bytes), 1) for source in sources]
    documents: list[Document] = []
    for source, share in zip(sources, shares, strict=True):
        allowed = chars * share / sum(shares)
        total_bytes = max(sum(source.sizes_bytes), 1)
        credit = 0.0 if source.spread_sample else allowed
        for part, size_bytes in enumerate(source.sizes_bytes):
            if source.spread_sample:
                credit += allowed * size_bytes / total_bytes
            if credit <= 0:
                continue
            for document in source.documents(part, FileScan(source.names[part], options)):
                documents.append(document)
                credit -= len(document)
                if credit <= 0:
                    break
    return documents
