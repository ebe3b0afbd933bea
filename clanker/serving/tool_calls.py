"""How a model writes a tool call, which its chat template shows, and reading calls in that form.

It covers each template that writes a call's arguments as JSON after its name, as those of Hermes,
Qwen, SmolLM3, Llama 3 and Mistral do.
"""

import json
import re
import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from clanker.data.messages import END_THINK, Conversation, Tool, checked_calls, checked_tools
from clanker.errors import UsageError
from clanker.inference.text_model import TextModel
from clanker.serialization.tables import Table

_NAME, _ARGUMENTS = "probe_name", {"probe_key": "probe_value"}
_ARGUMENTS_AS_JSON = re.compile(r'\{\s*"probe_key":\s*"probe_value"\s*\}')
_ID_LENGTH = 9  # which Mistral's templates demand
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class CallForm:
    """A call is `before`, the name, `between`, the arguments and `after`."""

    before: str
    between: str
    after: str
    marker_ids: frozenset[int]  # the special tokens in it
    end_id: int  # of a turn that makes a call

    @classmethod
    def of(cls, model: TextModel) -> "CallForm":
        parameters = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
        tools = checked_tools({"name": _NAME, "description": "Probe.", "parameters": parameters})
        call = {"id": "0" * _ID_LENGTH, "name": _NAME, "arguments": _ARGUMENTS}
        answer = {"role": "assistant", "content": "", "tool_calls": checked_calls(call, "A probe")}
        turns = ({"role": "user", "content": "Call it."}, answer)
        ids, scored = model.require_chat().encode(Conversation(turns, tools=tools))[-1]
        *written, end_id = (id_ for id_, is_scored in zip(ids, scored, strict=True) if is_scored)
        text = model.tokenizer.decode(written).rpartition(END_THINK)[2].strip()
        before, name, rest = text.partition(_NAME)
        if not name or (arguments := _ARGUMENTS_AS_JSON.search(rest)) is None:
            raise UsageError("The chat template writes tool calls in a form other than JSON.")
        markers = model.tokenizer.control_ids.intersection(written)
        return cls(before, rest[: arguments.start()], rest[arguments.end() :], markers, end_id)

    @property
    def opener(self) -> str:
        """The tag that announces a call. Empty if an answer is simply the call's JSON."""
        return re.split(r'\[?\s*\{|"', self.before)[0].strip()

    def start_in(self, text: str) -> int | None:
        """Where calls may begin."""
        if not self.opener:
            return 0 if text.lstrip().startswith(("{", "[")) else None
        return text.find(self.opener) if self.opener in text else None

    def calls_in(self, text: str, names: Collection[str]) -> list[Table]:
        """In OpenAI's form. None at all, unless each is whole and calls one of these tools."""
        parts = text.split(self.opener)[1:] if self.opener else [text]
        try:
            calls = [call for part in parts for call in self._read(part.strip())]
        except (ValueError, RecursionError, UsageError):
            return []
        functions = [call["function"] for call in calls]
        return (
            list(map(_for_client, functions)) if all(f["name"] in names for f in functions) else []
        )

    def _read(self, text: str) -> list[Table]:
        if text.startswith(("{", "[")):
            found = _DECODER.raw_decode(text)[0]
        else:  # the name stands outside the JSON
            name, _, rest = text.partition(self.between.strip() or "{")
            arguments = _DECODER.raw_decode(rest.lstrip() if self.between.strip() else "{" + rest)
            found = {"name": name.strip(), "arguments": arguments[0]}
        return checked_calls(found, "The answer")


def _for_client(function: Table) -> Table:
    id_ = "".join(secrets.choice(string.ascii_letters) for _ in range(_ID_LENGTH))
    called = {"name": function["name"], "arguments": json.dumps(function["arguments"])}
    return {"id": id_, "type": "function", "function": called}


def demanded_tools(choice: str | dict[str, Any] | None, tools: Sequence[Tool]) -> list[Tool]:
    """Those of which `tool_choice` demands that one be called."""
    if choice in (None, "auto", "none"):
        return []
    if not tools:
        raise UsageError("tool_choice demands a call, and there are no tools.")
    if choice == "required":
        return list(tools)
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
        raise UsageError("tool_choice must be none, auto, required, or a function among the tools.")
    return named[:1]
