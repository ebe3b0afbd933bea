"""A conversation's turns as datasets store them, brought into the form of `data/messages.py`."""

import ast
import itertools
import json
import re
from contextlib import suppress
from typing import Any

from clanker.data.messages import (
    REASONING_KEYS,
    ROLES,
    THOUGHT,
    Message,
    checked_calls,
    checked_messages,
)
from clanker.errors import UsageError
from clanker.prep.file_scan import FileScan, normal_name

WEIGHT_NAMES = ("weight", "loss_weight")
LABEL_NAMES = ("label", "kto_tag")
# Of a turn: 0 or false keeps it unscored.
_SWITCHES = (*WEIGHT_NAMES, *LABEL_NAMES, "loss", "loss_mask", "train", "training")
_PYTHON_START = re.compile(r"[\[{]+'")
_ARRAY_GAP = re.compile(r"(?<=[}\]])\n +(?=[{\[])")  # NumPy prints no commas between items
_PART_KEYS = ("type", "text", "value", "content", *REASONING_KEYS)
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_CALL = "function_call"  # ShareGPT's role for the assistant's call
_ROLE_OF = {
    "human": "user",
    "tool_call": _CALL,
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_CALL_KEYS = ("tool_calls", "function_call")


def from_cell(value: object) -> object:
    """A CSV cell holds a list or an object as JSON, or as pandas prints it."""
    if isinstance(value, str) and _PYTHON_START.match(value):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_ARRAY_GAP.sub(", ", value))
    return _from_json(value)


def _from_json(value: object) -> object:
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def as_turns(value: object) -> list[Any] | None:
    """`value` as a list of turns, if it begins as one, or is JSON that does."""
    value = _from_json(value)
    return value if isinstance(value, list) and value and is_turn(value[0]) else None


def as_whole_turns(value: object) -> list[Any] | None:
    """As `as_turns`, for a field that may also be text or JSON: each turn must be beyond doubt."""
    value = from_cell(value)
    turns = value if isinstance(value, list) else [value]
    for turn in turns:
        keys = standard_keys(turn) if isinstance(turn, dict) else {}
        if role_of(turn) not in (*ROLES, _CALL) or keys.keys().isdisjoint(("content", *_CALL_KEYS)):
            return None
    return turns or None


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and "role" in standard_keys(value)


def role_of(turn: object) -> str | None:
    role = standard_keys(turn).get("role") if isinstance(turn, dict) else None
    return _ROLE_OF.get(normal_name(role), normal_name(role)) if isinstance(role, str) else None


def is_answer(turn: object) -> bool:
    return role_of(turn) in ("assistant", _CALL)


def standard_keys(turn: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each turn the keys of all, so those that are null are dropped."""
    named = ((normal_name(key), value) for key, value in turn.items() if value is not None)
    return {_SHAREGPT_KEYS.get(key, key): value for key, value in named}


def as_switch(value: object) -> bool | None:
    """True or false, as JSON or a spreadsheet spells them. None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(normal_name(value))
    return value if isinstance(value, bool) else None


def as_weight(value: Any, scan: FileScan) -> int:
    """0 or 1, since a token is scored or not."""
    try:
        weight = float(value if (switch := as_switch(value)) is None else switch)
    except (TypeError, ValueError):
        weight = -1
    if not weight >= 0:
        raise UsageError(f"The weight {repr(value)[:40]} is not a number of 0 or more.")
    if weight not in (0, 1):
        scan.leave_out("weights other than 0 and 1, which count as 1")
    return int(weight > 0)


def standard_messages(turns: list[Any], scan: FileScan, first: int = 1) -> list[Message]:
    """Raises UsageError for turns that are malformed, which it counts from `first`."""
    standard = [_standard(turn, number, scan) for number, turn in enumerate(turns, first)]
    messages: list[Message] = []
    for turn, message in zip(turns, checked_messages(standard, first), strict=True):
        last = messages[-1] if messages else {}
        same_answer = last.get("role") == "assistant" and last.get("weight") == message.get(
            "weight"
        )
        if role_of(turn) == _CALL and same_answer and "tool_calls" in message:
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    _pair_calls_with_results(messages)
    return messages


def _standard(turn: object, number: int, scan: FileScan) -> object:
    if not isinstance(turn, dict):
        return turn
    role, keys = role_of(turn), standard_keys(turn)
    switches = [name for name in _SWITCHES if name in keys and _is_switch(name, keys[name])]
    weights = [as_weight(keys.pop(name), scan) for name in switches]
    if role == _CALL:
        calls = keys.pop("content", None)
        if isinstance(calls, str) and (thought := THOUGHT.match(calls)):
            calls, keys[REASONING_KEYS[0]] = calls[thought.end() :], thought[1].strip()
        role, keys = "assistant", keys | {"tool_calls": checked_calls(calls, f"Message {number}")}
    if role != "assistant" and [keys.pop(name) for name in REASONING_KEYS if name in keys]:
        scan.leave_out("the reasoning of turns that are not the assistant's")
    if keys.get("content") is not None:
        keys["content"] = _content(keys["content"], role, scan)
    for name, value in list(keys.items()):
        if name in _CALL_KEYS:
            keys[name] = _in_lower_case(value)
        elif name == "tool_call_id":
            keys[name] = str(value)
        elif name not in ("role", "content") and not isinstance(value, str):
            scan.leave_out(f"the key {name[:40]!r} of a turn")
    if role != "assistant" and any(weights):
        scan.leave_out("the weights of turns that are not the assistant's")
    return keys | ({"role": role} if role else {}) | ({} if all(weights) else {"weight": 0})


def _content(value: object, role: str | None, scan: FileScan) -> object:
    """Text, or a list of parts. Anything else, such as a tool's result, is its JSON."""
    if not isinstance(value, list) or (role == "tool" and not all(map(_is_part, value))):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    parts = _in_lower_case(value)
    keys = {key for part in parts if isinstance(part, dict) for key in part}
    for name in keys.difference(_PART_KEYS):
        scan.leave_out(f"the key {name[:40]!r} of a turn's part")
    return parts


def _is_switch(name: str, value: object) -> bool:
    return name in WEIGHT_NAMES or as_switch(value) is not None or value in (0, 1, "0", "1")


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and str(_in_lower_case(value).get("type")).endswith("text")


def _in_lower_case(value: Any) -> Any:
    """The keys of parts and of calls, but not those of a call's arguments, which are the user's."""
    if isinstance(value, list):
        return list(map(_in_lower_case, value))
    if not isinstance(value, dict):
        return value
    lower = {normal_name(key): item for key, item in value.items() if item is not None}
    return lower | ({"function": _in_lower_case(lower["function"])} if "function" in lower else {})


def _pair_calls_with_results(messages: list[Message]) -> None:
    """Most templates show no ids, so results are put in the order of their calls.

    ShareGPT has no ids, and Mistral's template insists on ones of nine characters.
    """
    count = 0
    for start, message in enumerate(messages, start=1):
        if not (calls := message.get("tool_calls")):
            continue
        ids = [call.setdefault("id", f"call{count + n:05d}") for n, call in enumerate(calls)]
        count, after = count + len(calls), messages[start : start + len(calls)]
        results = list(itertools.takewhile(lambda each: each["role"] == "tool", after))
        for result, id_ in zip(results, ids, strict=False):
            result.setdefault("tool_call_id", id_)
        if all(result["tool_call_id"] in ids for result in results):
            results.sort(key=lambda result: ids.index(result["tool_call_id"]))
            messages[start : start + len(results)] = results
