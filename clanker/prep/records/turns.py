"""A conversation's turns as datasets store them, brought into the form of `data/messages.py`."""

import json
from typing import Any

from clanker.data.messages import ROLES, Message, checked_calls, checked_messages
from clanker.errors import UsageError
from clanker.prep.file_scan import FileScan, normal_name

WEIGHT_NAMES = ("weight", "loss_weight")
LABEL_NAMES = ("label", "kto_tag")
_SWITCHES = (*LABEL_NAMES, "loss", "train", "training")  # of a turn: false keeps it unscored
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
    """A CSV cell holds a list or an object as JSON. Other values are returned as they are."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            pass
    return value


def as_turns(value: object) -> list[Any] | None:
    """`value` as a list of turns, if it begins as one."""
    value = from_cell(value)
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


def standard_messages(turns: list[Any], scan: FileScan) -> list[Message]:
    """Raises UsageError for turns that are malformed."""
    standard = [_standard(turn, number, scan) for number, turn in enumerate(turns, start=1)]
    messages: list[Message] = []
    for turn, message in zip(turns, checked_messages(standard), strict=True):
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
    weights = [as_weight(keys.pop(name), scan) for name in WEIGHT_NAMES if name in keys]
    switches = [name for name in _SWITCHES if as_switch(keys.get(name)) is not None]
    weights += [int(bool(as_switch(keys.pop(name)))) for name in switches]
    if role == _CALL:
        calls = checked_calls(keys.pop("content", None), f"Message {number}")
        role, keys = "assistant", keys | {"tool_calls": calls}
    content = keys.get("content")
    is_parts = isinstance(content, list) and (role != "tool" or all(map(_is_part, content)))
    if is_parts:
        keys["content"] = [_in_lower_case(part) for part in keys["content"]]
    elif content is not None and not isinstance(content, str):  # such as a tool's result
        keys["content"] = json.dumps(content, ensure_ascii=False)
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
    """ShareGPT has no ids, and Mistral's template insists on ones of nine characters."""
    count, waiting = 0, list[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [
                call.setdefault("id", f"call{count + n:05d}") for n, call in enumerate(calls)
            ]
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
