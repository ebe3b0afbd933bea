"""Token shards, and a split's shards read as one stream.

A shard is a safetensors file of whole documents: `tokens`, each document ending in end-of-text,
and `lengths`, one per document. A shard with conversations also has `scored`, one bit per token.
Without it, every token is scored.

Any stretch of the stream is read without touching the rest. No file stays open and no array of
all documents is held, so a stream may have thousands of shards.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from safetensors.numpy import save_file

from clanker.data.rows import Rows
from clanker.data.stored_options import token_bytes

BLOCK_DOCUMENTS = 256  # a shard's index has an entry for each block of so many documents
_DTYPES = {"U8": "u1", "U16": "<u2", "U32": "<u4", "I64": "<i8"}


def write_shard(
    path: Path,
    tokens: np.ndarray,
    lengths: np.ndarray,
    vocab_size: int,
    scored: np.ndarray | None = None,
) -> None:
    if int(tokens.max()) >= vocab_size or int(lengths.sum()) != len(tokens):
        raise ValueError(f"The tokens of {path} do not fit its vocabulary or its lengths.")
    arrays = {
        "tokens": np.ascontiguousarray(tokens, f"u{token_bytes(vocab_size)}"),
        "lengths": np.ascontiguousarray(lengths, np.int64),
    }
    if scored is not None and not scored.all():
        arrays["scored"] = np.packbits(scored)
    save_file(arrays, path)


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path

    def lengths(self, block: int | None = None) -> np.ndarray:
        """The lengths of the documents in one block, or in the whole shard."""
        with self.path.open("rb") as file:
            if block is None:
                return self._slice(file, "lengths", 0, None)
            return self._block_lengths(file, block, block + 1)

    @cached_property
    def block_starts(self) -> np.ndarray:
        """The first token of each block, and then the shard's end."""
        lengths = self.lengths()
        sizes = np.add.reduceat(lengths, np.arange(0, len(lengths), BLOCK_DOCUMENTS))
        return np.concatenate([[0], sizes.cumsum()])

    def is_conversation(self) -> np.ndarray:
        """For each document. Only in a conversation is the closing end-of-text not scored."""
        ends = self.lengths().cumsum()
        with self.path.open("rb") as file:
            return ~self._scored(file, 0, int(ends[-1]))[ends - 1]

    def is_unscored(self) -> np.ndarray:
        """For each document, whether none of its tokens is scored."""
        lengths = self.lengths()
        with self.path.open("rb") as file:
            scored = self._scored(file, 0, int(lengths.sum()))
        return ~np.logical_or.reduceat(scored, lengths.cumsum() - lengths)

    def read(self, start: int, stop: int) -> Rows:
        first, last = np.searchsorted(self.block_starts, [start + 1, stop]).tolist()
        with self.path.open("rb") as file:
            ends = (
                self.block_starts[first - 1] + self._block_lengths(file, first - 1, last).cumsum()
            )
            tokens = self._slice(file, "tokens", start, stop)
            scored = self._scored(file, start, stop)
        edges = np.concatenate([[start], ends[(start < ends) & (ends < stop)], [stop]])
        return Rows(tokens.astype(np.int64), np.diff(edges), scored)

    @cached_property
    def _arrays(self) -> dict[str, tuple[np.dtype, int, int]]:
        """Each array's type, its offset in the file and its length."""
        with self.path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
        return {
            name: (
                np.dtype(_DTYPES[entry["dtype"]]),
                8 + header_bytes + entry["data_offsets"][0],
                entry["shape"][0],
            )
            for name, entry in header.items()
        }

    def _slice(self, file: IO[bytes], name: str, start: int, stop: int | None) -> np.ndarray:
        dtype, offset, length = self._arrays[name]
        count = (length if stop is None else min(stop, length)) - start
        file.seek(offset + start * dtype.itemsize)
        return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    def _block_lengths(self, file: IO[bytes], first: int, stop: int) -> np.ndarray:
        return self._slice(file, "lengths", first * BLOCK_DOCUMENTS, stop * BLOCK_DOCUMENTS)

    def _scored(self, file: IO[bytes], start: int, stop: int) -> np.ndarray:
        if "scored" not in self._arrays:
            return np.ones(stop - start, bool)
        bits = np.unpackbits(self._slice(file, "scored", start // 8, (stop + 7) // 8))
        return bits[start % 8 :][: stop - start].view(bool)


class TokenStream:
    """The shards of one split, end to end."""

    def __init__(
        self, paths: Sequence[Path], token_counts: Sequence[int], has_conversations: bool = False
    ) -> None:
        self.shards = [Shard(path) for path in paths]
        self.shard_starts = np.cumsum([0, *token_counts])
        self.has_conversations = has_conversations

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def read(self, start: int, count: int) -> Rows:
        """`count` tokens from `start`, wrapping around at the end of the stream."""
        parts = []
        while count:
            start %= len(self)
            index = int(np.searchsorted(self.shard_starts, start, side="right")) - 1
            begin, end = self.shard_starts[index : index + 2].tolist()
            taken = min(count, end - start)
            parts.append(self.shards[index].read(start - begin, start - begin + taken))
            start, count = start + taken, count - taken
        return Rows.join(parts)

    def outline(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each shard, its documents' lengths and which of them are conversations."""
        return ((shard.lengths(), shard.is_conversation()) for shard in self.shards)

    def documents(self) -> Iterator[np.ndarray]:
        """Each document's tokens, end-of-text included."""
        return (document.tokens for document in self.scored_documents())

    def scored_documents(self) -> Iterator[Rows]:
        """As `documents`, each with the record of which tokens are scored."""
        for shard in self.shards:
            for start, stop in itertools.pairwise(shard.block_starts.tolist()):
                block = shard.read(start, stop)
                edges = itertools.pairwise([0, *block.lengths.cumsum().tolist()])
                for first, end in edges:
                    yield Rows(
                        block.tokens[first:end], np.array([end - first]), block.scored[first:end]
                    )
