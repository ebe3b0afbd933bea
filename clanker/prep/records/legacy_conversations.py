"""How rules 2 read conversations. Runs of that time rebuild their tokens by them.

They must never change, although they drop fields in silence. New data does not use them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clanker.data.messages import ROLES, Conversation, Message
from clanker.prep.file_scan import MAX_RECORD_CHARS, MISSING, FileScan, look_up, normal_name
from clanker.prep.records.turns import as_turns, standard_keys

_MESSAGES_NAMES = ("messages", "conversations", "conversation")
_PROMPT_NAMES, _INPUT_NAMES = ("instruction", "prompt"), ("input", "context")
_ANSWER_NAMES = ("completion", "output", "response")
_ROLE_OF = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model"), "assistant"
)


@dataclass(frozen=True)
class LegacyReader:
    """As `ConversationReader`, with the fields that a file's first records have."""

    messages: tuple[str, ...]  # any one of them
    system: str | None = None
    exchange: tuple[str, str | None, str] | None = None  # a prompt, its input, and the answer

    @classmethod
    def of_sample(cls, records: Sequence[dict[str, Any]]) -> tuple["LegacyReader", list[Any]]:
        """Also returns the records that are left for a field of text."""
        spelling = {normal_name(name): name for record in records for name in record}
        messages = tuple(spelling.get(name, name) for name in _MESSAGES_NAMES)
        reader = cls(messages, spelling.get("system", "system"))
        held = [name for name in messages if any(as_turns(each.get(name)) for each in records)]
        rest = [record for record in records if not any(name in record for name in held)]

        def first(names: Sequence[str]) -> str | None:
            for name in (spelling[name] for name in names if name in spelling):
                if any(isinstance(r.get(name), str) or as_turns(r.get(name)) for r in rest):
                    return name
            return None

        prompt, extra, answer = map(first, (_PROMPT_NAMES, _INPUT_NAMES, _ANSWER_NAMES))
        if prompt is None or answer is None:
            return reader, rest
        if extra is None and "instruction" in spelling:
            extra = spelling.get(_INPUT_NAMES[0], _INPUT_NAMES[0])
        return replace(reader, exchange=(prompt, extra, answer)), []

    def reads(self, name: str) -> bool:
        return name in (*self.messages, self.system, *(self.exchange or ()))

    def is_unanswered(self, record: dict[str, Any]) -> bool:
        return False

    def documents(
        self, record: dict[str, Any], place: str, scan: FileScan
    ) -> list[Conversation] | None:
        if not (turns := self._turns(record)):
            return None
        system = record.get(self.system or "")
        repeated = isinstance(turns[0], dict) and system in turns[0].values()
        if isinstance(system, str) and system.strip() and not repeated:
            turns = [{"role": "system", "content": system}, *turns]
        return list(self.of_turns(turns, place, scan))

    def of_turns(self, turns: list[Any], place: str, scan: FileScan) -> Iterator[Conversation]:
        messages = [message for message in map(_message, turns) if message is not None]
        if len(messages) < len(turns):
            scan.bad(place, "a turn has an unknown role, a tool call, or no text")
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

    def _turns(self, record: dict[str, Any]) -> list[Any] | None:
        for name in self.messages:
            if name in record and (turns := as_turns(record[name])):
                return turns
        if self.exchange is None:
            return None
        prompt, extra, answer = (name and look_up(record, name) for name in self.exchange)
        if answer is MISSING or not (prompt or answer):
            return None
        if isinstance(prompt, str) and isinstance(extra, str) and extra.strip():
            prompt = f"{prompt}\n\n{extra}" if prompt.strip() else extra
        asked = as_turns(prompt) or [{"role": "user", "content": prompt}]
        answer = "" if answer is None else answer
        return asked + (as_turns(answer) or [{"role": "assistant", "content": answer}])


def _message(turn: object) -> Message | None:
    keys = standard_keys(turn) if isinstance(turn, dict) else {}
    role, content = keys.get("role"), keys.get("content")
    role = _ROLE_OF.get(normal_name(role), normal_name(role)) if isinstance(role, str) else None
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else None
    has_call = keys.get("tool_calls") or keys.get("function_call")
    if role not in ROLES or has_call or not isinstance(content, str):
        return None
    others = {key: value for key, value in keys.items() if isinstance(value, str)}
    return others | {"role": role, "content": content}
