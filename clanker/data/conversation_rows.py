"""Where a stream with conversations is cut into rows, so that answers stay with their prompts.

1. A conversation that fits a row is never cut. If the row has no room left for it, it begins the
   next, and unscored padding completes the row. Plain text is cut anywhere.
2. A longer conversation gets rows of its own, each ending after the last answer that fits.
3. Where a prompt and its answer exceed a row, the prompt's start is left out, down to half a row
   of it. What is left of the answer goes on in the next row.

So each scored token is in exactly one row of an epoch, and every row has a scored token.
"""

import functools
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from clanker.console.log import log
from clanker.data.long_documents import LongDocuments
from clanker.data.rows import Rows
from clanker.data.shards import TokenStream


class ConversationRows:
    def __init__(self, stream: TokenStream | LongDocuments, row_len: int) -> None:
        self._stream, self._row_len = stream, row_len
        self.conversations = 0
        self.too_long = 0  # conversations that are longer than a row
        cuts, offset = [], 0
        for lengths, is_conversation in stream.outline():
            self.conversations += int(is_conversation.sum())
            self.too_long += int((is_conversation & (lengths > row_len)).sum())
            edges = np.cumsum(np.append(offset, lengths)).tolist()
            cuts.append(np.fromiter(self._cut(edges, is_conversation.tolist()), (np.int64, 2)))
            offset = edges[-1]
        self._cuts = np.concatenate(cuts)  # [rows, 2]: where each starts and stops in the stream
        self._padding_id = stream.read(len(stream) - 1, 1).tokens[0]  # end-of-text

    def __len__(self) -> int:
        return len(self._cuts)

    @property
    def padding_share(self) -> float:
        return 1 - int(np.diff(self._cuts).sum()) / (len(self) * self._row_len)

    def read(self, index: int) -> Rows:
        start, stop = self._cuts[index].tolist()
        rows, room = self._stream.read(start, stop - start), self._row_len - (stop - start)
        if not room:
            return rows
        padding = Rows(np.full(room, self._padding_id), np.array([room]), np.zeros(room, bool))
        return Rows.join([rows, padding])

    def _cut(self, edges: list[int], is_conversation: list[bool]) -> Iterator[tuple[int, int]]:
        """The rows of one shard. `edges` are its documents' starts, and then its end."""
        start = edges[0]
        while start < edges[-1]:
            stop = min(start + self._row_len, edges[-1])
            document = bisect_right(edges, stop) - 1
            if edges[document] < stop and is_conversation[document]:
                stop = edges[document]
            if stop == start:
                stop = edges[document + 1]
                scored = self._stream.read(start, stop - start).scored
                yield from ((start + a, start + b) for a, b in _cut_long(scored, self._row_len))
            else:
                yield start, stop
            start = stop


def _cut_long(scored: np.ndarray, row_len: int) -> Iterator[tuple[int, int]]:
    """The rows of a conversation that is longer than a row, by rules 2 and 3."""
    answers = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)
    start = stop = 0
    for first, end in answers.tolist():
        if end - start > row_len and stop > start:
            yield start, stop
            start = stop
        if end - start > row_len:
            start = max(start, first - max(row_len - (end - first), row_len // 2))
        while end - start > row_len:
            yield start, start + row_len
            start += row_len
        stop = end
    if stop > start:
        yield start, stop


@functools.lru_cache(maxsize=8)
def conversation_rows(stream: TokenStream | LongDocuments, row_len: int) -> ConversationRows:
    """Made once for each stream and row length, and reported then."""
    rows = ConversationRows(stream, row_len)
    log.info(
        "%s of %s conversations are longer than a row of %s tokens, and are cut between turns "
        "where that is possible. An epoch is %s rows, of which %s is padding.",
        f"{rows.too_long:,}",
        f"{rows.conversations:,}",
        f"{row_len:,}",
        f"{len(rows):,}",
        f"{rows.padding_share:.0%}",
    )
    return rows
