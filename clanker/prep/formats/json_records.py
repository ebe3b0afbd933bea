"""JSON: a record a line, or an array of records, which is read without loading it whole."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from clanker.data.messages import Conversation
from clanker.errors import UsageError
from clanker.prep.file_scan import MAX_NESTING, MAX_RECORD_CHARS, FileScan, Records, flattened
from clanker.prep.formats.text import bounded_lines
from clanker.prep.records import legacy
from clanker.prep.records.field_choice import names_the_text, read_records
from clanker.prep.records.turns import as_turns

_BLOCK_CHARS = 1 << 20
_MAX_WRAPPER_FIELDS = 1000
# A number may have any count of digits, and `int` refuses very many.
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda n: int(n) if len(n) < 300 else float(n))
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # files joined end to end bring their marks along

_Values = Iterator[tuple[Any, int]]  # each with its line number


class _OversizedError(Exception):
    """The value at hand is larger than a record may be."""


def read_json(file: IO[str], suffix: str, scan: FileScan) -> Iterator[str | Conversation]:
    head = file.read(1 << 20).lstrip()
    file.seek(0)
    if _has_a_record_a_line(head, suffix, scan):
        records = _line_records(file, scan)
    else:
        records = _checked(_JsonStream(file, scan).records(), scan)
    if scan.options.uses_legacy_rules:
        return legacy.read_json_records(records, scan)
    return read_records(records, scan)


def _has_a_record_a_line(head: str, suffix: str, scan: FileScan) -> bool:
    """The file's start decides, since suffixes are often wrong about it."""
    lines = [line.strip() for line in head.strip().split("\n", 2)[:2]]
    if len(lines) == 2 and not scan.options.uses_legacy_rules and as_turns(lines[0]):
        return True
    if suffix != ".json":
        return not head.startswith(("[", "{\n"))
    return len(lines) == 2 and lines[0][:1] in ("{", '"') and lines[0][-1] in ("}", '"')


def _line_records(file: IO[str], scan: FileScan) -> Records:
    for number, line in enumerate(bounded_lines(file, scan), start=1):
        if not (line := line.strip(" \t\n\ufeff\x1a")):
            continue
        try:
            record = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            scan.bad(f"line {number}", f"it is not JSON ({error.msg}: column {error.colno})")
        except RecursionError:
            raise _too_deep(scan, number) from None
        else:
            may_be_deep = line.count("{") + line.count("[") > MAX_NESTING
            if may_be_deep and _depth_exceeds(record, MAX_NESTING):
                raise _too_deep(scan, number)
            yield record, f"line {number}"


class _JsonStream:
    """The values of a JSON stream, with a top-level array opened into its elements.

    Each value is parsed by `json`. A streaming library such as ijson would refuse what real files
    hold and `json` reads: NaN, and raw tabs within strings.
    """

    def __init__(self, file: IO[str], scan: FileScan) -> None:
        self._file, self._scan = file, scan
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> _Values:
        try:
            while first := self._peek():
                yield from self._elements() if first == "[" else self._top_level_value()
        except _OversizedError:
            raise self._scan.too_large(f"line {self._line}") from None

    def _top_level_value(self) -> _Values:
        try:
            value, line = self._value()
        except _OversizedError:
            if self._peek() != "{":
                raise
            yield from self._wrapped_elements()
        else:
            yield from ((record, line) for record in _unwrap(value, self._scan))

    def _wrapped_elements(self) -> _Values:
        """The records of a {"data": [...]} that is too large to be parsed whole."""
        lists: list[str] = []
        for _ in range(_MAX_WRAPPER_FIELDS):
            self._at += 1  # past the brace or the comma
            self._peek()
            name, _line = self._value()
            if self._peek() != ":":
                raise self._broken("a colon is missing", self._line)
            self._at += 1
            if self._peek() == "[" and not _is_record({str(name): None}, self._scan):
                yield from self._list_in_wrapper(str(name), lists)
            else:
                self._value()
            if self._peek() != ",":
                break
        if not lists:
            raise _OversizedError
        if self._peek() != "}":
            raise self._broken("a comma or the object's end is missing", self._line)
        self._at += 1

    def _list_in_wrapper(self, name: str, lists: list[str]) -> _Values:
        """Yield its elements if they are the records. `lists` names those that were."""
        elements = self._elements()
        for first, line in elements:
            if not isinstance(first, dict) and name != "data":
                continue
            lists.append(name)
            if len(lists) > 1:
                raise UsageError(
                    f"{self._scan.name} holds two lists of records, {lists[0]!r} and {name!r}. "
                    "Save each in a file of its own."
                )
            yield first, line
            yield from elements

    def _elements(self) -> _Values:
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != "]":
                raise self._broken("a comma or the array's end is missing", self._line)
        self._at += 1

    def _value(self) -> tuple[Any, int]:
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(self._text) - 16 or "Unterminated" in error.msg
                if not (cut_short and self._fill()):
                    raise self._broken(
                        error.msg, line + self._text.count("\n", self._at, error.pos)
                    ) from None
            except RecursionError:
                raise _too_deep(self._scan, line) from None
            else:
                self._move(end)
                return value, line

    def _peek(self) -> str:
        while True:
            self._move(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_RECORD_CHARS:
            raise _OversizedError
        more = self._file.read(min(max(_BLOCK_CHARS, held), MAX_RECORD_CHARS + 1 - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str, line: int) -> UsageError:
        return UsageError(
            f"{self._scan.name}, line {line}: it is not JSON ({cause}), and nothing after "
            "that can be read. Fix the file."
        )


def _unwrap(value: Any, scan: FileScan) -> list[Any]:
    """The records of {"data": [...]}, or else the value as the only record."""
    if not scan.options.uses_legacy_rules and _is_columns(value):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if isinstance(value, dict) and not _is_record(value, scan):
        lists = [item for item in value.values() if isinstance(item, list) and item]
        if not scan.options.uses_legacy_rules and len(lists) > 1:
            lists = [items for items in lists if isinstance(items[0], dict)]
        if len(lists) == 1 and (len(value) == 1 or isinstance(lists[0][0], dict)):
            return lists[0]
    return [value]


def _is_columns(value: Any) -> bool:
    """Whether it is a table stored by column, as {"text": [...], "label": [...]}."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if len(columns) < 2 or not all(isinstance(column, list) and column for column in columns):
        return False
    is_flat = not any(isinstance(column[0], dict) for column in columns)
    return is_flat and len(set(map(len, columns))) == 1


def _is_record(value: dict[str, Any], scan: FileScan) -> bool:
    names = list(flattened(value))
    if scan.options.uses_legacy_rules:
        return legacy.named_field(names, scan) is not None
    return names_the_text(names, scan)


def _checked(values: _Values, scan: FileScan) -> Records:
    for value, line in values:
        if _depth_exceeds(value, MAX_NESTING):
            raise _too_deep(scan, line)
        yield value, f"line {line}"


def _depth_exceeds(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_depth_exceeds(item, depth - 1) for item in items)


def _too_deep(scan: FileScan, line: int) -> UsageError:
    return UsageError(
        f"{scan.name}, line {line}: a record is nested past the limit of {MAX_NESTING} levels."
    )
