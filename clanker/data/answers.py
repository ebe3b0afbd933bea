"""A drafter's data: the prompts in a stream, its parent's answers, and the two as one stream.

A prompt is a document with no scored token. Any other document is trained on as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from clanker.data.row_order import permute
from clanker.data.rows import Rows
from clanker.data.shards import TokenStream
from clanker.serialization.hashes import derive_seed

_SORTED_BATCHES = 8  # prompts are sorted by length within so many batches, to need little padding
_TEXT_PROMPT_TOKENS = 64


def _none() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class Answers:
    """Prompts with their answers, end to end. The first `held_out` are for validation."""

    tokens: np.ndarray = field(default_factory=_none)
    lengths: np.ndarray = field(default_factory=_none)
    prompt_lengths: np.ndarray = field(default_factory=_none)
    held_out: int = 0

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Rows:
        tokens = self.tokens[self.starts[index] :][: self.lengths[index]].astype(np.int64)
        scored = np.arange(len(tokens)) >= self.prompt_lengths[index]
        return Rows(tokens, np.array([len(tokens)]), scored)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum(dtype=np.int64) - self.lengths

    def plus(self, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> "Answers":
        """The first that are added are the held-out ones."""
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        return Answers(
            np.concatenate([self.tokens, *texts], dtype=np.int32),
            np.concatenate([self.lengths, list(map(len, texts))], dtype=np.int32),
            np.concatenate([self.prompt_lengths, list(map(len, prompts))], dtype=np.int32),
            self.held_out or len(texts),
        )

    def write(self, path: Path) -> None:
        arrays = {name: getattr(self, name) for name in ("tokens", "lengths", "prompt_lengths")}
        save_file(arrays | {"held_out": np.array([self.held_out])}, path)

    @classmethod
    def read(cls, path: Path) -> "Answers":
        found = load_file(path)
        held_out = int(found["held_out"][0])
        return cls(found["tokens"], found["lengths"], found["prompt_lengths"], held_out)


class Prompts:
    """A stream's documents, told apart into prompts and the others."""

    def __init__(self, stream: TokenStream, longest: int) -> None:
        """A prompt of more than `longest` tokens loses its start."""
        self.stream, self._longest = stream, longest
        outline = list(stream.outline())
        self.lengths, self.is_conversation = map(np.concatenate, zip(*outline, strict=True))
        self.starts = self.lengths.cumsum() - self.lengths
        is_prompt = np.concatenate([shard.is_unscored() for shard in stream.shards])
        self._prompts, self.others = np.flatnonzero(is_prompt), np.flatnonzero(~is_prompt)

    def __len__(self) -> int:
        return len(self._prompts)

    def count_too_long(self) -> int:
        return int((self.lengths[self._prompts] - 1 > self._longest).sum())

    def batch(self, number: int, size: int, seed: int) -> list[list[int]]:
        """The prompts of one step of answering. The batches cover each prompt once."""
        window, place = divmod(number, _SORTED_BATCHES)
        first, key = window * _SORTED_BATCHES * size, derive_seed("prompts", seed)
        numbers = range(first, min(first + _SORTED_BATCHES * size, len(self)))
        documents = [self._prompts[permute(n, len(self), key)] for n in numbers]
        documents.sort(key=lambda document: self.lengths[document])
        batches = -(-len(documents) // size)
        start = permute(place, batches, derive_seed("prompts", seed, window)) * size
        return [self._prompt_of(document) for document in documents[start : start + size]]

    def spread(self, count: int) -> list[list[int]]:
        """Prompts from all over the stream. A document with text of its own gives its start."""
        documents = np.flatnonzero(self.lengths > 1)
        chosen = documents[
            np.linspace(0, len(documents) - 1, min(count, len(documents)), dtype=int)
        ]
        return [self._prompt_of(document) for document in chosen]

    def _prompt_of(self, document: int) -> list[int]:
        rows = self.stream.read(int(self.starts[document]), int(self.lengths[document]))
        answers = np.flatnonzero(rows.scored[1:] & ~rows.scored[:-1]) + 1
        stop = len(rows.tokens) - 1  # without end-of-text
        if not self.is_conversation[document]:
            stop = min(_TEXT_PROMPT_TOKENS, len(rows.tokens) // 2)
        elif len(answers):
            stop = answers[-1]
        return rows.tokens[:stop][-self._longest :].tolist()


class AnsweredStream(TokenStream):
    """The answers that are not held out, and then the documents that were no prompts."""

    def __init__(self, answers: Answers, prompts: Prompts, parent_vocab_size: int) -> None:
        self._answers, self._prompts, self._vocab_size = answers, prompts, parent_vocab_size
        self._answered = len(answers) - answers.held_out
        self._is_conversation = np.append(
            np.ones(self._answered, bool), prompts.is_conversation[prompts.others]
        )
        lengths = np.append(answers.lengths[answers.held_out :], prompts.lengths[prompts.others])
        self._edges = np.append(0, lengths.cumsum())
        self.has_conversations = bool(self._is_conversation.any())

    def __len__(self) -> int:
        return int(self._edges[-1])

    def outline(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield np.diff(self._edges), self._is_conversation

    def read(self, start: int, count: int) -> Rows:
        parts = []
        while count:
            start %= len(self)
            index = int(np.searchsorted(self._edges, start, side="right")) - 1
            taken = min(count, int(self._edges[index + 1]) - start)
            parts.append(self._part(index, start - int(self._edges[index]), taken))
            start, count = start + taken, count - taken
        return Rows.join(parts)

    def _part(self, index: int, offset: int, count: int) -> Rows:
        if index < self._answered:
            rows, part = (
                self._answers[self._answers.held_out + index],
                slice(offset, offset + count),
            )
            return Rows(rows.tokens[part], np.array([count]), rows.scored[part])
        start = self._prompts.starts[self._prompts.others[index - self._answered]]
        rows = self._prompts.stream.read(int(start) + offset, count)
        is_known = rows.tokens < self._vocab_size  # prep may have added its own end-of-text
        return Rows(rows.tokens, rows.lengths, rows.scored & is_known)
