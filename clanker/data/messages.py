"""The messages and tools of a conversation, in the one form that chat templates are given."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from clanker.errors import UsageError

# `role` and `content`, any other text that a template may read, and perhaps `tool_calls`.
# An answer that is not to be learned has a `weight` of 0.
Message = dict[str, Any]
Tool = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # the first is ours
THINK, END_THINK = "<think>", "</think>"
THOUGHT = re.compile(r"<think>(.*?)</think>", re.DOTALL)  # reasoning within a content


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    where: str = ""  # its file and line, in case the chat template refuses it
    tools: tuple[Tool, ...] = ()
    arguments: Mapping[str, Any] | None = None  # of the template, for this conversation alone
    is_prompt: bool = False  # it ends where an answer would begin, and nothing of it is scored
    details: str = ""  # its tools, calls and reasoning as text. Earlier rules counted none

    @cached_property
    def _chars(self) -> int:
        return sum(len(message["content"]) for message in self.messages) + len(self.details)

    def __len__(self) -> int:
        """In characters, as for text."""
        return self._chars

    def __str__(self) -> str:
        lines = [f"{message['role']}: {message['content']}" for message in self.messages]
        return "\n".join([*lines, self.details] if self.details else lines)


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def checked_messages(messages: object, first: int = 1) -> list[Message]:
    """Each content is a string, with its text parts joined, and each call's arguments an object."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("The messages must be a list with at least one message.")
    return [_checked(item, f"Message {number}") for number, item in enumerate(messages, first)]


def checked_tools(tools: object) -> tuple[Tool, ...]:
    """In OpenAI's form. A bare function, as ShareGPT has it, is wrapped."""
    tools = _from_json(tools, "The tools are") or ()
    checked = []
    for number, tool in enumerate(tools if isinstance(tools, list | tuple) else [tools], start=1):
        tool = _from_json(tool, f"Tool {number} is")
        function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise UsageError(f"Tool {number} must be a function with a name.")
        if function is tool:
            function = {key: value for key, value in tool.items() if key != "type"}
            tool = {"type": "function", "function": function}
        checked.append(dict(tool))
    return tuple(checked)


def checked_calls(calls: object, name: str) -> list[dict[str, Any]]:
    calls = _from_json(calls, f"{name} has tool calls that are")
    checked = []
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise UsageError(f"{name} has a tool call that names no function.")
        given = function.get("arguments", function.get("parameters")) or {}
        arguments = _from_json(given, f"{name} has a tool call whose arguments are")
        if not isinstance(arguments, Mapping):
            raise UsageError(f"{name} has a tool call whose arguments are not a JSON object.")
        id_ = {"id": str(call["id"])} if call.get("id") else {}
        called = {"name": function["name"], "arguments": dict(arguments)}
        checked.append(id_ | {"type": "function", "function": called})
    return checked


def _checked(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise UsageError(f"{name} must be an object with a role and a content.")
    if message.get("role") not in ROLES:
        role = repr(message.get("role"))[:40]
        raise UsageError(f"{name} has the role {role}, which is none of {', '.join(ROLES)}.")
    checked: Message = {key: value for key, value in message.items() if isinstance(value, str)}
    checked.pop("function_call", None)
    checked.pop("tool_calls", None)
    if calls := message.get("tool_calls") or message.get("function_call"):
        if message["role"] != "assistant":
            raise UsageError(f"{name} holds a tool call, which only the assistant can make.")
        if calls := checked_calls(calls, name):
            checked["tool_calls"] = calls
    thoughts = list(dict.fromkeys(checked.pop(key) for key in REASONING_KEYS if key in checked))
    content = message.get("content")
    if isinstance(content, list | tuple):
        parts = [_part(part, name) for part in content]
        thoughts += [text for is_thought, text in parts if is_thought]
        content = "\n".join(text for is_thought, text in parts if not is_thought)
    if any(thoughts):
        checked[REASONING_KEYS[0]] = "\n".join(filter(None, thoughts))
    if content is None and (calls or any(thoughts)):
        content = ""
    if not isinstance(content, str):
        raise UsageError(f"{name} needs a content that is a string or a list of text parts.")
    return checked | {"content": content} | ({"weight": 0} if message.get("weight") == 0 else {})


def _part(part: object, name: str) -> tuple[bool, str]:
    """Whether it is reasoning, and its text."""
    if isinstance(part, str):
        return False, part
    kind = (part.get("type") or "text") if isinstance(part, Mapping) else type(part).__name__
    if isinstance(part, Mapping):
        is_thought = kind in REASONING_KEYS
        is_text = is_thought or str(kind).endswith("text")
        for key in ("text", kind, "value", "content") if is_text else ("text",):
            if isinstance(part.get(key), str):
                return is_thought, part[key]
        if is_text:
            raise UsageError(f"{name} has a text part without a text.")
    raise UsageError(f"{name} has a part of type {repr(kind)[:40]}, and only text is supported.")


def _from_json(value: object, subject: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{subject} not valid JSON ({error}).") from None
