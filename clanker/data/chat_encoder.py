"""Conversations to ids, and to the record of which ids are the assistant's.

The tokenizer knows each placeholder of `chat_text.py` as an added token. The text is encoded whole,
with special tokens off: the ids are those of `transformers`, and a marker that a message spells
stays text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from clanker.data.chat_format import ChatFormat
from clanker.data.chat_text import ChatText, Rendered, placeholder
from clanker.data.messages import Conversation, checked_messages, checked_tools
from clanker.data.tokenizer import Tokenizer

Scored = tuple[list[int], list[bool]]  # ids, and which of them are scored


class ChatEncoder:
    def __init__(self, chat: ChatFormat, tokenizer: Tokenizer) -> None:
        self.format, self._tokenizer = chat, tokenizer
        markers = {
            id_: token
            for id_, token in tokenizer.added_tokens.items()
            if token.special or id_ in tokenizer.control_ids or _is_marker(token.content, chat)
        }
        self.text = ChatText(chat, {token.content: id_ for id_, token in markers.items()})
        self._backend = tokenizer.copy_backend()
        self._backend.post_processor = None  # it may trim the offsets
        if plain := [token.content for token in markers.values() if not token.special]:
            self._backend.add_special_tokens(plain)
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(
                    placeholder(id_),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for id_, token in markers.items()
            ]
        )
        self._marker_ids = {self._backend.token_to_id(placeholder(id_)): id_ for id_ in markers}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        ids = {self._marker_ids[self._backend.token_to_id(end)] for end in self.text.ends}
        return frozenset(ids | {self._tokenizer.eot_id})

    def prompt(
        self, messages: object, tools: object = None, arguments: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids that `apply_chat_template` gives, up to where the assistant's turn begins."""
        turns = tuple(checked_messages(messages))
        return self.encode(Conversation(turns, "", checked_tools(tools), arguments, True))[0][0]

    def encode(self, conversation: Conversation) -> list[Scored]:
        """Its documents. Scored is each answer that is learned, with the token that ends it."""
        return self.encode_batch(self.text.documents(conversation))

    def encode_batch(self, documents: Sequence[Rendered]) -> list[Scored]:
        texts = [document.text for document in documents]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return list(map(self._scored_ids, documents, encodings))

    def _scored_ids(self, document: Rendered, encoding: tokenizers.Encoding) -> Scored:
        ids, offsets = encoding.ids, encoding.offsets if document.answers else []
        scored = [False] * len(ids)
        for start, end in document.answers:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            stop = bisect_left(offsets, end, key=lambda offset: offset[0])
            scored[first:stop] = [True] * (stop - first)
        if not self._tokenizer.control_ids.isdisjoint(ids):  # text has hit one as an ordinary piece
            pieces = [self._tokenizer.spell_out([id_]) for id_ in ids]
            scored = [flag for flag, piece in zip(scored, pieces, strict=True) for _ in piece]
            ids = [id_ for piece in pieces for id_ in piece]
        return [self._marker_ids.get(id_, id_) for id_ in ids], scored


@lru_cache(maxsize=4)
def chat_encoder(chat: ChatFormat, tokenizer: Tokenizer) -> ChatEncoder:
    """Made once, since it copies the tokenizer."""
    return ChatEncoder(chat, tokenizer)


def stop_ids_of(chat: ChatFormat | None, tokenizer: Tokenizer) -> frozenset[int]:
    """The ids that end a sample: end-of-text, and a template's end of turn and `eos_token`."""
    return chat_encoder(chat, tokenizer).stop_ids if chat else frozenset([tokenizer.eot_id])


def _is_marker(token: str, chat: ChatFormat) -> bool:
    """Whether an added token delimits turns, although its tokenizer does not call it special."""
    in_template = token.startswith("<|") and token in chat.template
    return in_template or token in (chat.eos_token, chat.bos_token)
