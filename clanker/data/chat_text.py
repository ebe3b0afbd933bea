"""A conversation as its template's text, with the characters that a model is to write.

An answer is what the template adds to the prompt for that turn. Where a later turn rewrites an
earlier one, as templates do that strip old reasoning, the earlier one gets a document of its own.

A marker is a special token. Only the template may write one, so each that it writes becomes a
placeholder, a random word that no message can spell.
"""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from clanker.data.chat_format import ChatFormat
from clanker.data.chat_template import render_template
from clanker.data.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    THOUGHT,
    Conversation,
    Message,
    is_learned,
)
from clanker.data.tokenizer import whole_characters
from clanker.errors import UsageError

_SECRET = secrets.token_hex(6)
_PLACEHOLDER = re.compile(rf"\[{_SECRET}:\d+\]")
_BREAK = f"({_SECRET}:break)"  # inside a marker that a message spells, while the template runs
_BEGIN, _END = f"({_SECRET}:begin)", f"({_SECRET}:end)"  # around an answer, to find it again
_REASONING = REASONING_KEYS[0]
_FEW_ANSWERS = 8  # rendering each turn apart takes time in the square of their number
_MOST_RENDERED_CHARS = 200_000_000  # over all the turns of one conversation
_NO_END = "The chat template ends an answer with no special token."


def placeholder(id_: int) -> str:
    return f"[{_SECRET}:{id_}]"


@dataclass(frozen=True)
class Rendered:
    text: str  # with placeholders for its markers
    answers: list[tuple[int, int]]  # the characters that are scored
    left_out: frozenset[str] = frozenset()  # what the template has no place for, in words


class ChatText:
    def __init__(self, chat: ChatFormat, markers: Mapping[str, int]) -> None:
        self._chat = chat
        self._placeholders = {marker: placeholder(id_) for marker, id_ in markers.items()}
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)))
        self._whole_shapes: set[int] = set()  # of conversations from which nothing is dropped

    @cached_property
    def ends(self) -> frozenset[str]:
        """The placeholders of the markers that end an answer."""
        end_of_turn = _PLACEHOLDER.search(self._example[1].rpartition(_END)[2])
        eos = self._placeholders.get(self._chat.eos_token or "")
        return frozenset(filter(None, [end_of_turn and end_of_turn[0], eos]))

    def documents(self, conversation: Conversation) -> list[Rendered]:
        """One, unless the template rewrites earlier turns. Raises UsageError if it cannot serve."""
        chat = self._for_template(conversation)
        if chat.tools and not self._chat.mentions("tools"):
            raise UsageError(
                "The chat template drops the tools, since it has no form for any. Leave them out, "
                "or use a model whose template has one."
            )
        whole = self._render(chat, chat.messages, chat.is_prompt)
        self._check_nothing_is_dropped(chat)
        if chat.is_prompt:
            return [Rendered(whole, [])]
        turns = [number for number, each in enumerate(chat.messages) if is_learned(each)]
        if len(turns) > _FEW_ANSWERS and (found := self._all_at_once(chat, whole, turns)):
            return [found]
        if len(turns) * len(whole) > _MOST_RENDERED_CHARS:
            raise UsageError(
                f"The conversation has {len(turns):,} answers, and each must be rendered with all "
                "that comes before it. That is too much text: split the conversation."
            )
        documents, left_out = [Rendered(whole, [])], self._unread_keys(chat)
        for turn in reversed(turns):
            if (answer := self._answer(chat, turn, whole)) is not None:
                text, start, end = answer
                if not documents[0].text.startswith(text[:end]):
                    documents.insert(0, Rendered(text, []))
                documents[0].answers.insert(0, (start, end))
                left_out |= _unwritten(conversation.messages[turn], text[start:end])
            else:
                left_out.add("the score of an answer that comes before any question")
        first, *others = [each for each in documents if each.answers] or documents
        return [replace(first, left_out=frozenset(left_out)), *others]

    def by_earlier_rules(self, conversation: Conversation) -> Rendered:
        """As rules 2 have it: one text, in which each answer is found by its content."""
        messages = tuple(map(self._as_text, conversation.messages))
        chat = replace(conversation, messages=messages)
        text = self._render(chat, messages, False)
        return Rendered(text, self._bracketed_answers(chat, text))

    def _for_template(self, conversation: Conversation) -> Conversation:
        """With the names that this template knows, and with no marker spelled whole."""
        mentions, messages = self._chat.mentions, []
        for original in conversation.messages:
            message = self._as_text(original)
            if message["role"] == "developer" and not mentions("developer"):
                message["role"] = "system"
            if _REASONING in message and not mentions(_REASONING):
                message |= dict.fromkeys(REASONING_KEYS, message[_REASONING])
            if message["role"] == "assistant":  # it writes these itself, special or not
                for tag in (THINK, END_THINK):
                    message["content"] = message["content"].replace(_BREAK.join(tag), tag)
            messages.append(message)
        tools, arguments = self._as_text([conversation.tools, conversation.arguments])
        return replace(conversation, messages=tuple(messages), tools=tools, arguments=arguments)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda match: _BREAK.join(match[0]), whole_characters(value))
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list | tuple) else value

    def _render(self, chat: Conversation, messages: Sequence[Message], prompted: bool) -> str:
        variables = {"messages": messages, "add_generation_prompt": prompted}
        variables |= {"tools": chat.tools or None, **(chat.arguments or {})}
        text = render_template(self._chat, variables)
        text = self._marker.sub(lambda match: self._placeholders[match[0]], text)
        return text.replace(_BREAK, "")

    def _answer(self, chat: Conversation, turn: int, whole: str) -> tuple[str, int, int] | None:
        """The text up to that turn, and where in it the answer starts and ends."""
        before, is_last = chat.messages[:turn], turn == len(chat.messages) - 1
        try:
            text = whole if is_last else self._render(chat, chat.messages[: turn + 1], False)
            opened = text[: text.rfind(self._opening) + len(self._opening)]
            prompt = self._render(chat, before, True) if before else opened
        except UsageError:
            if any(message["role"] == "user" for message in before):
                raise
            return None  # a greeting, which this template never asks a model for
        start = len(prompt if text.startswith(prompt) else _common_start(prompt, text))
        asked = _last_line(before[-1]["content"].replace(_BREAK, "")) if before else ""
        if asked in prompt and asked not in prompt[:start]:
            raise UsageError("The chat template rewrites a prompt once it has an answer.")
        if END_THINK in prompt[start:] and END_THINK in text[start:]:
            raise UsageError(
                "An answer has reasoning, and the chat template's prompt leaves no room for any, "
                "as with enable_thinking=false."
            )
        markers = [each for each in _PLACEHOLDER.finditer(text) if each.end() > start]
        closing = next((each for each in markers if each[0] in self.ends), None)
        if closing is None and markers and not text[markers[-1].end() :].strip():
            closing = markers[-1]  # some templates end a tool call with a marker of its own
        if closing is None:
            raise UsageError(_NO_END)
        return text, start, closing.end()

    def _all_at_once(self, chat: Conversation, whole: str, turns: list[int]) -> Rendered | None:
        """For plain turns that the template leaves alone, as a few of them show."""
        if any(_REASONING in each or "tool_calls" in each for each in chat.messages):
            return None
        if any(END_THINK in each["content"] for each in chat.messages):
            return None
        said = [number for number, each in enumerate(chat.messages) if each["role"] == "assistant"]
        try:
            spans = dict(zip(said, self._bracketed_answers(chat, whole), strict=True))
        except UsageError:
            return None
        for turn in (turns[0], *turns[-2:]):
            text, start, end = self._answer(chat, turn, whole) or ("", 0, 0)
            if spans[turn] != (start, end) or not whole.startswith(text[:end]):
                return None
        return Rendered(whole, [spans[turn] for turn in turns], frozenset(self._unread_keys(chat)))

    def _bracketed_answers(self, chat: Conversation, text: str) -> list[tuple[int, int]]:
        """An answer runs from where generation would begin through the marker that ends it."""
        bracketed = self._render(chat, list(map(_bracket_answer, chat.messages)), False)
        before_ends = bracketed.split(_END)
        count = sum(message["role"] == "assistant" for message in chat.messages)
        if len(before_ends) != count + 1 or "".join(before_ends).replace(_BEGIN, "") != text:
            raise UsageError("The chat template drops or rewrites one of the assistant's turns.")
        answers, done = [], 0
        for part in before_ends[:-1]:
            before, found, _ = part.partition(_BEGIN)
            start = done + len(before)  # a template that trims reasoning may have lost _BEGIN
            end = done + len(part) - len(found)
            if self._opening and (at := text.rfind(self._opening, done, start)) >= 0:
                start = at + len(self._opening)
            closing = _PLACEHOLDER.search(text, end)
            if closing is None or text[end : closing.start()].strip():
                raise UsageError(_NO_END)
            answers.append((start, closing.end()))
            done = end
        return answers

    def _check_nothing_is_dropped(self, chat: Conversation) -> None:
        """Each message, call and tool gets a tag, which must then be in the text."""
        turns = [(each["role"], len(each.get("tool_calls", ()))) for each in chat.messages]
        shape = hash((*turns, len(chat.tools), chat.is_prompt, str(chat.arguments)))
        if shape in self._whole_shapes:
            return
        names: dict[str, str] = {}

        def tagged(text: str, name: str) -> str:
            names[tag := f"x{_SECRET}x{len(names)}x"] = name
            return text + tag

        def renamed(tool: dict[str, Any], name: str) -> dict[str, Any]:
            function = tool["function"]
            return tool | {"function": function | {"name": tagged(function["name"], name)}}

        messages = []
        for number, each in enumerate(chat.messages, start=1):
            if calls := each.get("tool_calls"):
                name = f"the tool call of message {number}"
                messages.append(each | {"tool_calls": [renamed(call, name) for call in calls]})
            else:
                name = f"message {number}, of the role {each['role']}"
                messages.append(each | {"content": tagged(each["content"], name)})
        tools = tuple(renamed(tool, "the tools") for tool in chat.tools)
        text = self._render(replace(chat, tools=tools), messages, chat.is_prompt)
        written = set(re.findall(rf"x{_SECRET}x\d+x", text))
        if dropped := [name for tag, name in names.items() if tag not in written]:
            cure = " Put its text in the user's message." if "system" in dropped[0] else ""
            raise UsageError(f"The chat template drops {dropped[0]}, from the finished text.{cure}")
        if len(self._whole_shapes) < 10_000:
            self._whole_shapes.add(shape)

    def _unread_keys(self, chat: Conversation) -> set[str]:
        keys = set().union(*chat.messages) - {"role", "content", "weight", "tool_call_id"}
        keys = (keys - {*REASONING_KEYS, "tool_calls"}) | set(chat.arguments or ())
        return {f"the key {key!r}" for key in keys if not self._chat.mentions(key)}

    @cached_property
    def _example(self) -> tuple[str, str]:
        """What the template writes after a question: to prompt an answer, and around a real one."""
        turns = {"role": "user", "content": _BEGIN}, {"role": "assistant", "content": _END}
        chat = Conversation(turns)
        prompted, answered = self._render(chat, turns[:1], True), self._render(chat, turns, False)
        return prompted.rpartition(_BEGIN)[2], answered.rpartition(_BEGIN)[2]

    @cached_property
    def _opening(self) -> str:
        """What stands just before generation begins, from its last marker on."""
        shared = _common_start(*self._example)
        starts = [match.start() for match in _PLACEHOLDER.finditer(shared)]
        return shared[max(starts, default=0) :]


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def _unwritten(message: Message, answer: str) -> set[str]:
    """The parts of an answer that its template has no place for."""
    pieces = THOUGHT.split(message["content"])  # what is said, and then by turns what is thought
    parts = {"reasoning": [message.get(_REASONING, ""), *pieces[1::2]]}
    if "tool_calls" in message:
        parts["the text beside a tool call"] = pieces[::2]
    elif len(pieces) > 1:
        parts["text that stands before an answer's reasoning"] = pieces[::2]
    return {
        name
        for name, texts in parts.items()
        if any(_last_line(text) not in answer for text in texts)
    }


def _bracket_answer(message: Message) -> Message:
    """The brackets go inside any white space, which templates often trim."""
    if message["role"] != "assistant":
        return message
    content = message["content"]
    stop = len(content.rstrip())
    start = min(len(content) - len(content.lstrip()), stop)
    bracketed = content[:start] + _BEGIN + content[start:stop] + _END + content[stop:]
    return message | {"content": bracketed}
