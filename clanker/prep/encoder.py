"""Documents to tokens, quickly.

`fastokens` does the work where it can. `tokenizers` stays the reference: it encodes a part of
every batch again, and any difference is raised, so that prep can start over on the reference.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clanker.data.chat_encoder import chat_encoder
from clanker.data.chat_format import ChatFormat
from clanker.data.rows import Rows
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.prep.file_scan import malformed
from clanker.prep.records.conversations import Conversation
from clanker.prep.sources import Document

_PIECE_CHARS = 65_536  # `tokenizers` takes over a hundred bytes for each character that it holds
_CHECKED_CHARS = 1500
# Where pre-tokenizers cut anyway: before a word's space, or else before a lone newline.
_SAFE_CUTS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\w)(?=\n\w)"))
_PROBE = (
    "It's 12345.6 o'clock; WE'LL see\tabout\nthat.\r\n\n   def f(x):\n\treturn x  \n"
    "Բարեւ աշխարհ 你好，世界 😀👩‍👩‍👧 e\u0301 \u00e9 \u00a0\u2028\x00\x85 "
    "<|mask|><|endoftext|></s> end "
)


class EncodersDifferError(Exception):
    """The fast encoder gave other ids than the reference."""


class NoChatFormatError(Exception):
    """The data holds a conversation, and the tokenizer was made for plain text alone."""


@dataclass(frozen=True)
class Encoded:
    rows: Rows  # with end-of-text after each document
    refused: int  # conversations that the chat template refused, under --skip-bad


def pieces_of(text: str) -> Iterator[str]:
    """A long text in pieces, cut where no token spans the cut."""
    start = 0
    while len(text) - start > 2 * _PIECE_CHARS:
        window = (start + _PIECE_CHARS, start + 16 * _PIECE_CHARS)
        match = next(filter(None, (cut.search(text, *window) for cut in _SAFE_CUTS)), None)
        if match is None and window[1] >= len(text):
            break
        end = match.start() if match else window[1]
        yield text[start:end]
        start = end
    yield text[start:]


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: ChatFormat | None = None,
        *,
        fast: bool = True,
        skip_bad: bool = False,
        start_token: bool = False,
    ) -> None:
        self.start_id = tokenizer.start_id if start_token else None
        self.tokenizer, self._chat, self._skip_bad = tokenizer, chat, skip_bad
        self._is_control = np.zeros(tokenizer.vocab_size, bool)
        self._is_control[list(tokenizer.control_ids)] = True
        self.fast_backend = _fast_backend(tokenizer) if fast else None
        words = ["one", " two", "\nthree"]  # some tokenizers treat a text's start specially
        apart = list(itertools.chain(*tokenizer.encode_batch(words)))
        self._may_cut = apart == tokenizer.encode("".join(words))

    def encode(self, documents: Sequence[Document]) -> Encoded:
        texts = [document for document in documents if isinstance(document, str)]
        pieces = [list(pieces_of(text)) if self._may_cut else [text] for text in texts]
        encoded, counts = self._encode_pieces(list(itertools.chain(*pieces))), map(len, pieces)
        chats = self._encode_conversations([d for d in documents if isinstance(d, Conversation)])
        end = np.array([self.tokenizer.eot_id], np.uint32)
        start = [] if self.start_id is None else [np.array([self.start_id], np.uint32)]
        arrays, lengths, total = [end[:0]], [], 0
        scored_from: dict[int, list[bool]] = {}  # each conversation's flags, by its first token
        for document in documents:
            if isinstance(document, str):
                parts = [*start, *itertools.islice(encoded, next(counts))]
            elif isinstance(document, np.ndarray):
                parts = [document] if document[0] == self.start_id else [*start, document]
            elif chat := next(chats):
                parts, scored_from[total] = [np.array(chat[0], np.uint32)], [*chat[1], False]
            else:
                continue
            arrays += [*parts, end]
            lengths.append(sum(map(len, parts)) + 1)
            total += lengths[-1]
        scored = np.ones(total, bool)
        for first, flags in scored_from.items():
            scored[first : first + len(flags)] = flags
        rows = Rows(np.concatenate(arrays), np.array(lengths, np.int64), scored)
        return Encoded(rows, len(documents) - len(lengths))

    def _encode_conversations(
        self, conversations: list[Conversation]
    ) -> Iterator[tuple[list[int], list[bool]] | None]:
        """None for each that is skipped."""
        if not conversations:
            return iter(())
        if self._chat is None:
            raise NoChatFormatError
        encoder, rendered = chat_encoder(self._chat, self.tokenizer), {}
        for index, conversation in enumerate(conversations):
            try:
                rendered[index] = encoder.render(conversation.messages)
            except UsageError as error:
                if not self._skip_bad:
                    raise malformed(conversation.where, str(error)) from None
        encoded = dict(zip(rendered, encoder.encode_batch(list(rendered.values())), strict=True))
        return map(encoded.get, range(len(conversations)))

    def _encode_pieces(self, pieces: list[str]) -> Iterator[np.ndarray]:
        if self.fast_backend is not None and pieces:
            flat, edges = self.fast_backend.encode_batch_flat(pieces)
            ids, offsets = np.frombuffer(flat, "<u4"), np.frombuffer(edges, "<u8").tolist()
            checked = pieces[len(ids) % len(pieces)][:_CHECKED_CHARS]
            if not self._is_control[ids].any():  # else the reference spells them out
                if self.fast_backend.encode(checked).ids != self.tokenizer.encode(checked):
                    raise EncodersDifferError
                return (ids[start:stop] for start, stop in itertools.pairwise(offsets))
        return (np.array(ids, np.uint32) for ids in self.tokenizer.encode_batch(pieces))


def _fast_backend(tokenizer: Tokenizer) -> Any:
    """None where the library is missing, lacks this kind of tokenizer, or fails the probe."""
    table = json.loads(tokenizer.definition)
    words = [token for token in table["added_tokens"] if token["id"] not in tokenizer.control_ids]
    table.update(added_tokens=words, truncation=None, padding=None, post_processor=None)
    try:
        import fastokens

        backend = fastokens.Tokenizer.from_json_str(json.dumps(table))
        return backend if backend.encode(_PROBE).ids == tokenizer.encode(_PROBE) else None
    except (ImportError, ValueError, RuntimeError):
        return None
