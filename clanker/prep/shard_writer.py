"""The long part of prep: read, encode on every core, and write shards in order.

Batches and shards end at points that depend on the text alone, so neither the worker count nor a
kill changes a byte.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from clanker.console.progress import progress_bar
from clanker.data.rows import Rows
from clanker.data.stored_options import token_bytes
from clanker.data.tokenizer import Tokenizer
from clanker.errors import OutOfTimeError
from clanker.prep.encoder import Encoded, Encoder
from clanker.prep.mixture import Mixture, SourcePosition
from clanker.prep.sources import Document
from clanker.prep.workspace import Workspace

BATCH_CHARS = 1 << 20
SHARD_TOKENS = 1 << 24
_MAX_THREADS = 4  # each call already spreads over the cores; more only hide the gaps between
_CUT_ABOVE = 0.01  # of the limit: a document that would leave more room unused is cut to fit


@dataclass(frozen=True)
class ReadState:
    """Where the reading stood at the end of a batch."""

    places: tuple[SourcePosition, ...]
    withheld: int
    skipped: Counter[str]
    share_read: float


@dataclass(frozen=True)
class Remainder:
    """What is left after the last full shard."""

    rows: Rows | None
    read: ReadState
    skipped: Counter[str]  # as in the state, up to the end
    reached_limit: bool


def write_shards(
    mixture: Mixture,
    workspace: Workspace,
    encoder: Encoder,
    workers: int,
    deadline: float | None,
) -> Remainder:
    """Write each full shard, until the text ends or --scale is reached."""
    tokenizer = encoder.tokenizer
    limit, dtype = workspace.state.options.max_tokens, f"u{token_bytes(tokenizer.vocab_size)}"
    total = workspace.state.train_tokens
    skipped, held = Counter(workspace.state.skipped), []
    with progress_bar("Tokenizing", "tokens", total) as advance:
        for encoded, read in _encoded(mixture, workspace, encoder, workers):
            rows = replace(encoded.rows, tokens=encoded.rows.tokens.astype(dtype))
            reached_limit = total + len(rows.tokens) >= limit
            held.append(_fit(rows, limit - total, limit, tokenizer) if reached_limit else rows)
            total += len(held[-1].tokens)
            skipped += encoded.skipped
            if reached_limit:
                break
            advance(total, min(limit, total / max(read.share_read, 1e-9)))
            chars = sum(place.chars for place in read.places)
            mixture.look_ahead((limit - total) * chars / max(total, 1))
            if total - workspace.state.train_tokens >= SHARD_TOKENS:
                workspace.add_shard("train", Rows.join(held), tokenizer.vocab_size)
                workspace.save(places=read.places, withheld=read.withheld, skipped=dict(skipped))
                held.clear()
                if deadline is not None and time.time() > deadline:
                    raise OutOfTimeError(
                        f"The time box ended with {total:,} tokens prepared, before training "
                        "began. The same command resumes from there."
                    )
    return Remainder(Rows.join(held) if held else None, read, skipped, reached_limit)


def _fit(rows: Rows, room: int, limit: int, tokenizer: Tokenizer) -> Rows:
    """The documents that fit in `room` tokens. The next is cut to fit, if it is plain text."""
    lengths = rows.lengths[rows.lengths.cumsum() <= room]
    left = room - int(lengths.sum())
    if (
        left > max(limit * _CUT_ABOVE, 1)
        and rows.scored[rows.lengths[: len(lengths) + 1].sum() - 1]
    ):
        lengths = np.append(lengths, left)
    tokens = rows.tokens[: lengths.sum()]
    tokens[-1:] = tokenizer.eot_id
    return Rows(tokens, lengths, rows.scored[: len(tokens)])


def _encoded(
    mixture: Mixture, workspace: Workspace, encoder: Encoder, workers: int
) -> Iterator[tuple[Encoded, ReadState]]:
    threads = min(workers, _MAX_THREADS)
    pending: deque[tuple[Future[Encoded], ReadState]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for documents, read in _batches(mixture, workspace):
            pending.append((pool.submit(encoder.encode, documents), read))
            if len(pending) > threads:
                future, oldest = pending.popleft()
                yield future.result(), oldest
        for future, read in pending:
            yield future.result(), read


def _batches(mixture: Mixture, workspace: Workspace) -> Iterator[tuple[list[Document], ReadState]]:
    """The last batch may be empty: it carries the final ReadState."""
    holdout, withheld = workspace.state.holdout, workspace.state.withheld
    assert holdout is not None
    held_lengths = holdout.lengths()
    batch: list[Document] = []
    chars = 0

    def read_state() -> ReadState:
        return ReadState(mixture.places(), withheld, mixture.skipped(), mixture.share_read())

    for document in mixture:
        parts = [document]
        if len(document) in held_lengths:
            parts = holdout.training_parts(document)
            withheld += sum(map(len, parts)) < len(document)
        batch += parts
        chars += sum(map(len, parts))
        if chars >= BATCH_CHARS:
            yield batch, read_state()
            batch, chars = [], 0
    yield batch, read_state()
