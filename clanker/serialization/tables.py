"""Frozen dataclasses to and from the plain tables that JSON and TOML hold.

Reading is strict: an unknown key or a value of the wrong type is an error that names it.
"""

import dataclasses
import difflib
import functools
import json
import math
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from clanker.errors import UsageError

T = TypeVar("T")

_type_hints: Any = functools.cache(typing.get_type_hints)
Table = dict[str, Any]

_NAMES = {
    int: "a whole number",
    float: "a finite number",
    str: "text",
    bool: "true or false",
    dict: "a table",
}


def to_table(value: Any) -> Any:
    """Fields that are None are left out, since TOML has no null."""
    if dataclasses.is_dataclass(value):
        pairs = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {name: to_table(item) for name, item in pairs if item is not None}
    if isinstance(value, Mapping):
        return {key: to_table(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_table(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def json_line(table: Table) -> str:
    """Strict JSON, which has no word for a number that is not finite."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in table.items()
    }
    return json.dumps(finite)


def from_table(cls: type[T], table: object, where: str) -> T:
    """Build `cls` from a table. `where` says, in errors, what was being read."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{where} must be a table, not {table!r}.")
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for key in sorted(table.keys() - fields.keys()):
        raise _unknown_key(key, fields, where)
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{where} lacks the key {name!r}.")
    hints = _type_hints(cls)
    return cls(**{key: _read(hints[key], item, f"{where}: {key}") for key, item in table.items()})


def read_field(cls: type, name: str, value: Any, where: str) -> Any:
    """One field of `cls`, held to the same rules as in a table."""
    hints = _type_hints(cls)
    if name not in hints:
        raise _unknown_key(name, hints, where)
    return _read(hints[name], value, f"{where}: {name}")


def _unknown_key(key: str, known: Iterable[str], where: str) -> UsageError:
    close = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
    return UsageError(f"{where} has the unknown key {key!r}. {hint}")


def flattened(table: Any, path: str = "") -> Table:
    """Each value under its dotted path. Tables in a list are numbered from 1."""
    if isinstance(table, list) and table and isinstance(table[0], dict):
        table = dict(enumerate(table, start=1))
    if not isinstance(table, dict):
        return {path: table}
    parts = (flattened(value, f"{path}.{key}".lstrip(".")) for key, value in table.items())
    return {key: value for part in parts for key, value in part.items()}


def _read(hint: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # `X | None`, or `X | tuple[X, ...] | None`
        is_several = len(arguments) == 3 and isinstance(value, list | tuple)
        return None if value is None else _read(arguments[1 if is_several else 0], value, where)
    if origin is tuple:
        return _read_list(arguments, value, where)
    if origin is dict:
        pairs = _read(dict, value, where).items()
        return {key: _read(arguments[1], item, f"{where}: {key}") for key, item in pairs}
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{where} must be one of {', '.join(arguments)}, not {value!r}.")
        return value
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_table(hint, value, where)
    if hint is Path:
        return Path(_read(str, value, where))
    if hint is float and type(value) is int:
        return float(value)
    if hint is Any or (type(value) is hint and (hint is not float or math.isfinite(value))):
        return value
    raise UsageError(f"{where} must be {_NAMES[hint]}, not {value!r}.")


def _read_list(hints: tuple[Any, ...], value: Any, where: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise UsageError(f"{where} must be a list, not {value!r}.")
    if hints[-1] is Ellipsis:
        hints = hints[:1] * len(value)
    if len(hints) != len(value):
        raise UsageError(f"{where} must have {len(hints)} items, not {value!r}.")
    items = enumerate(zip(hints, value, strict=True), start=1)
    return tuple(_read(hint, item, f"{where} #{number}") for number, (hint, item) in items)
