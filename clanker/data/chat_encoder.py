"""Conversations to ids, and to the record of which ids are the assistant's.

A marker is a special token that a template writes. Only the template may write one, so each of its
markers is replaced by a placeholder, a random word that the tokenizer knows as an added token. The
text is then encoded whole, with special tokens off: the ids are those of `transformers`, and a
marker that a message spells stays text.
"""

import os
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from clanker.data.chat_format import ChatFormat
from clanker.data.chat_template import ChatTemplate
from clanker.data.messages import Message, checked_messages
from clanker.data.tokenizer import Tokenizer, whole_characters
from clanker.errors import UsageError

_SECRET = secrets.token_hex(6)  # no text can spell what is made from it
_PLACEHOLDER = re.compile(rf"\[{_SECRET}:\d+\]")
_BREAK = f"({_SECRET}:break)"  # inside a marker that a message spells, while the template runs
_BEGIN, _END = f"({_SECRET}:begin)", f"({_SECRET}:end)"  # around an answer, to find it again


@dataclass(frozen=True)
class Rendered:
    text: str  # with placeholders for its markers
    answers: list[tuple[int, int]]  # the characters that are scored


class ChatEncoder:
    def __init__(self, chat: ChatFormat, tokenizer: Tokenizer) -> None:
        self.format, self._tokenizer, self._template = chat, tokenizer, ChatTemplate(chat)
        markers = {
            id_: token
            for id_, token in tokenizer.added_tokens.items()
            if token.special or id_ in tokenizer.control_ids or _is_marker(token.content, chat)
        }
        self._placeholders = {token.content: f"[{_SECRET}:{id_}]" for id_, token in markers.items()}
        longest_first = sorted(self._placeholders, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)))
        self._backend = tokenizer.copy_backend()
        self._backend.post_processor = None  # it may trim the offsets
        if plain := [token.content for token in markers.values() if not token.special]:
            self._backend.add_special_tokens(plain)
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._placeholders[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in markers.values()
            ]
        )
        self._marker_ids = {
            self._backend.token_to_id(self._placeholders[token.content]): id_
            for id_, token in markers.items()
        }

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        ends = (self._end_of_turn, self._placeholders.get(self.format.eos_token or ""))
        ids = {self._marker_ids[self._backend.token_to_id(end)] for end in ends if end}
        return frozenset(ids | {self._tokenizer.eot_id})

    def render(self, messages: Sequence[Any], add_generation_prompt: bool = False) -> Rendered:
        safe = [
            {key: self._as_text(value) for key, value in message.items()}
            for message in checked_messages(messages)
        ]
        text = self._render(safe, add_generation_prompt)
        if not (count := sum(message["role"] == "assistant" for message in safe)):
            return Rendered(text, [])
        bracketed = self._render(list(map(_bracket_answer, safe)), add_generation_prompt)
        before_ends = bracketed.split(_END)
        if len(before_ends) != count + 1 or "".join(before_ends).replace(_BEGIN, "") != text:
            raise UsageError("The chat template drops or rewrites one of the assistant's turns.")
        return Rendered(text, self._find_answers(text, before_ends[:-1]))

    def encode(
        self, messages: Sequence[Any], add_generation_prompt: bool = False
    ) -> tuple[list[int], list[bool]]:
        """The ids that `transformers.apply_chat_template` gives, and which of them are scored.

        Scored is each assistant turn, with the token that ends it. Messages that are malformed,
        or that the template refuses, raise UsageError.
        """
        return self.encode_batch([self.render(messages, add_generation_prompt)])[0]

    def encode_batch(self, conversations: Sequence[Rendered]) -> list[tuple[list[int], list[bool]]]:
        texts = [conversation.text for conversation in conversations]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return list(map(self._scored_ids, conversations, encodings))

    def _as_text(self, text: str) -> str:
        return self._marker.sub(lambda match: _BREAK.join(match[0]), whole_characters(text))

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        text = self._template.render(messages, add_generation_prompt)
        text = self._marker.sub(lambda match: self._placeholders[match[0]], text)
        return text.replace(_BREAK, "")

    def _find_answers(self, text: str, before_ends: list[str]) -> list[tuple[int, int]]:
        """An answer runs from where generation would begin through the marker that ends it."""
        answers, done = [], 0
        for part in before_ends:
            before, found, _ = part.partition(_BEGIN)
            start = done + len(before)  # a template that trims reasoning may have lost _BEGIN
            end = done + len(part) - len(found)
            if self._opening and (at := text.rfind(self._opening, done, start)) >= 0:
                start = at + len(self._opening)
            closing = _PLACEHOLDER.search(text, end)
            if closing is None or text[end : closing.start()].strip():
                raise UsageError("The chat template ends an answer with no special token.")
            answers.append((start, closing.end()))
            done = end
        return answers

    @cached_property
    def _example(self) -> tuple[str, str]:
        """What the template writes after a question: to prompt an answer, and around a real one."""
        question = {"role": "user", "content": _BEGIN}
        answer = {"role": "assistant", "content": _END}
        prompted, answered = self._render([question], True), self._render([question, answer], False)
        return prompted.rpartition(_BEGIN)[2], answered.rpartition(_BEGIN)[2]

    @cached_property
    def _opening(self) -> str:
        """What stands just before generation begins, from its last marker on."""
        shared = os.path.commonprefix(self._example)  # noqa: RUF071
        starts = [match.start() for match in _PLACEHOLDER.finditer(shared)]
        return shared[max(starts, default=0) :]

    @cached_property
    def _end_of_turn(self) -> str | None:
        match = _PLACEHOLDER.search(self._example[1].rpartition(_END)[2])
        return match[0] if match else None

    def _scored_ids(
        self, conversation: Rendered, encoding: tokenizers.Encoding
    ) -> tuple[list[int], list[bool]]:
        ids, offsets = encoding.ids, encoding.offsets
        scored = [False] * len(ids)
        for start, end in conversation.answers:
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


def _bracket_answer(message: Message) -> Message:
    """The brackets go inside any white space, which templates often trim."""
    if message["role"] != "assistant":
        return message
    content = message["content"]
    stop = len(content.rstrip())
    start = min(len(content) - len(content.lstrip()), stop)
    bracketed = content[:start] + _BEGIN + content[start:stop] + _END + content[stop:]
    return message | {"content": bracketed}
