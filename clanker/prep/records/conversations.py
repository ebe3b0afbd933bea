"""Conversations as datasets store them, brought into the one form of `clanker.data.messages`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from clanker.data.messages import Message, checked_messages
from clanker.errors import UsageError
from clanker.prep.file_scan import MAX_RECORD_CHARS, FileScan, normal_name

MESSAGES_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("instruction", "prompt")
INPUT_NAMES = ("input", "context")  # what an instruction is about
ANSWER_NAMES = ("completion", "output", "response")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLE_OF = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model"), "assistant"
)


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    where: str  # its file and line, in case the chat template refuses it

    def __len__(self) -> int:
        """In characters, as for text."""
        return sum(len(message["content"]) for message in self.messages)

    def __str__(self) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.messages)


def as_turns(value: object) -> list[Any] | None:
    """`value` as a list of turns, if it is one. A CSV cell holds such a list as JSON."""
    if isinstance(value, str) and value.startswith("["):
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            return None
    if isinstance(value, list) and value and is_turn(value[0]):
        return value
    return None


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and "role" in _standard_keys(value)


def exchange_turns(prompt: object, extra: object, answer: object) -> list[Any]:
    """A prompt and its answer. Either may be a string, or a list of turns of its own."""
    if isinstance(prompt, str) and isinstance(extra, str) and extra.strip():
        prompt = f"{prompt}\n\n{extra}" if prompt.strip() else extra
    asked = as_turns(prompt) or [{"role": "user", "content": prompt}]
    answer = "" if answer is None else answer
    return asked + (as_turns(answer) or [{"role": "assistant", "content": answer}])


def conversation(turns: list[Any], place: str, scan: FileScan) -> Iterator[Conversation]:
    """Yield the conversation if it has an answer to learn. Otherwise count it, or stop."""
    try:
        messages = checked_messages(list(map(_standard_turn, turns)))
    except UsageError as error:
        scan.bad(place, str(error))
        return
    for message in messages:
        message["content"] = scan.whole_characters(message["content"])
    found = Conversation(tuple(messages), f"{scan.name}, {place}")
    if len(found) > MAX_RECORD_CHARS:
        raise scan.too_large(place)
    if any(each["role"] == "assistant" and each["content"].strip() for each in messages):
        yield found
    else:
        scan.skipped["conversations without an answer"] += 1


def _standard_keys(turn: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each turn the keys of all, so those that are null are dropped."""
    named = ((normal_name(key), value) for key, value in turn.items() if value is not None)
    return {_SHAREGPT_KEYS.get(key, key): value for key, value in named}


def _standard_turn(turn: object) -> object:
    if not isinstance(turn, dict):
        return turn
    turn = _standard_keys(turn)
    if isinstance(role := turn.get("role"), str):
        turn["role"] = _ROLE_OF.get(normal_name(role), normal_name(role))
    return turn
