"""Documents to tokens, quickly.

`fastokens` does the work where it can. `tokenizers` stays the reference: it encodes a part of
every batch again, and any difference is raised, so that prep can start over on the reference.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clanker.data.chat_encoder import Scored, chat_encoder
from clanker.data.chat_format import ChatFormat
from clanker.data.chat_template import RunawayTemplateError
from clanker.data.messages import Conversation
from clanker.data.rows import Rows
from clanker.data.stored_options import StoredOptions
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.prep.file_scan import JOINER, LEFT_OUT, malformed
from clanker.prep.sources import Document

_REFUSED = "conversations that the chat template refuses"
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
    skipped: Counter[str]  # what the chat template refused or had no place for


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
        options: StoredOptions = StoredOptions(),  # noqa: B008
        *,
        fast: bool = True,
    ) -> None:
        self.start_id = tokenizer.start_id if options.uses_start_token else None
        self.tokenizer, self._chat, self._options = tokenizer, chat, options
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
        conversations, skipped = (
            [d for d in documents if isinstance(d, Conversation)],
            Counter[str](),
        )
        chats = self._encode_conversations(conversations, skipped)
        end = np.array([self.tokenizer.eot_id], np.uint32)
        start = [] if self.start_id is None else [np.array([self.start_id], np.uint32)]
        arrays, lengths, total = [end[:0]], [], 0
        scored_from: dict[int, list[bool]] = {}  # each conversation's flags, by its first token
        for document in documents:
            if isinstance(document, Conversation):
                for ids, flags in next(chats):
                    arrays += [np.array(ids, np.uint32), end]
                    lengths.append(len(ids) + 1)
                    scored_from[total] = [*flags, False]
                    total += lengths[-1]
                continue
            if isinstance(document, str):
                parts = [*start, *itertools.islice(encoded, next(counts))]
            else:
                parts = [document] if document[0] == self.start_id else [*start, document]
            arrays += [*parts, end]
            lengths.append(sum(map(len, parts)) + 1)
            total += lengths[-1]
        scored = np.ones(total, bool)
        for first, flags in scored_from.items():
            scored[first : first + len(flags)] = flags
        return Encoded(Rows(np.concatenate(arrays), np.array(lengths, np.int64), scored), skipped)

    def _encode_conversations(
        self, conversations: list[Conversation], skipped: Counter[str]
    ) -> Iterator[list[Scored]]:
        """The documents of each, and none for one that is skipped."""
        if self._chat is None:
            if conversations and not self._options.prompts:
                raise NoChatFormatError
            return map(self._without_template, conversations)
        if not conversations:
            return iter(())
        encoder, rendered = chat_encoder(self._chat, self.tokenizer), []
        for conversation in conversations:
            try:
                if self._options.reads_every_field:
                    rendered.append(encoder.text.documents(conversation))
                else:
                    rendered.append([encoder.text.by_earlier_rules(conversation)])
            except RunawayTemplateError:
                raise
            except UsageError as error:
                if not self._options.skip_bad:
                    raise malformed(conversation.where, str(error)) from None
                rendered.append([])
                skipped[_REFUSED] += 1
        documents = list(itertools.chain(*rendered))
        for what in itertools.chain(*(document.left_out for document in documents)):
            skipped[f"{LEFT_OUT}{what}, which the chat template does not write"] = 1
        encoded = iter(encoder.encode_batch(documents))
        return (list(itertools.islice(encoded, len(each))) for each in rendered)

    def _without_template(self, conversation: Conversation) -> list[Scored]:
        """A drafter's parent that only continues text can learn no markers."""
        text = JOINER.join(message["content"] for message in conversation.messages)
        ids = ([] if self.start_id is None else [self.start_id]) + self.tokenizer.encode(text)
        return [(ids, [not conversation.is_prompt] * len(ids))]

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
