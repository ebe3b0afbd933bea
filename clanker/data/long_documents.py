"""The long documents of a stream, as a stream of their own."""

from collections.abc import Iterator

import numpy as np

from clanker.data.options import MIN_LONG_SHARE
from clanker.data.rows import Rows
from clanker.data.shards import BLOCK_DOCUMENTS, TokenStream


class LongDocuments:
    """The documents of `length` tokens or more.

    Where they are less than `MIN_LONG_SHARE` of the tokens, the next longest make up for it:
    a stage must not learn a handful of documents by heart.
    """

    def __init__(self, stream: TokenStream, length: int) -> None:
        self._stream, self._min_length = stream, _min_length_of(stream, length)
        self.has_conversations = stream.has_conversations
        sizes = []  # for each shard, the tokens of long documents in each of its blocks
        for shard in stream.shards:
            lengths = shard.lengths()
            kept = np.where(lengths >= self._min_length, lengths, 0)
            sizes.append(np.add.reduceat(kept, np.arange(0, len(kept), BLOCK_DOCUMENTS)))
        self._first_blocks = np.cumsum([0, *map(len, sizes)])
        self._block_starts = np.concatenate([[0], *sizes]).cumsum()

    def __len__(self) -> int:
        return int(self._block_starts[-1])

    def read(self, start: int, count: int) -> Rows:
        """As `TokenStream.read`."""
        parts = []
        while count:
            start %= len(self)
            parts.append(self._read_within_document(start, count))
            start, count = start + len(parts[-1].tokens), count - len(parts[-1].tokens)
        return Rows.join(parts)

    def outline(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `TokenStream.outline`."""
        for lengths, is_conversation in self._stream.outline():
            yield lengths[lengths >= self._min_length], is_conversation[lengths >= self._min_length]

    def _read_within_document(self, start: int, most: int) -> Rows:
        block = int(np.searchsorted(self._block_starts, start, side="right")) - 1
        index = int(np.searchsorted(self._first_blocks, block, side="right")) - 1
        shard, block_in_shard = self._stream.shards[index], block - int(self._first_blocks[index])
        lengths = shard.lengths(block_in_shard)
        ends = (
            self._block_starts[block] + np.where(lengths >= self._min_length, lengths, 0).cumsum()
        )
        document = int(np.searchsorted(ends, start, side="right"))
        left = int(ends[document]) - start
        end_in_shard = int(shard.block_starts[block_in_shard] + lengths[: document + 1].sum())
        return shard.read(end_in_shard - left, end_in_shard - left + min(left, most))


def _min_length_of(stream: TokenStream, length: int) -> int:
    tokens_by_length = np.zeros(length + 1)
    for shard in stream.shards:
        lengths = shard.lengths()
        counted = np.bincount(lengths.clip(max=length), weights=lengths)
        tokens_by_length[: len(counted)] += counted
    from_longest = tokens_by_length[::-1].cumsum()
    return length - int(np.searchsorted(from_longest, MIN_LONG_SHARE * len(stream)))
