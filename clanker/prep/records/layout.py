"""How a file's records become documents, once it is settled which fields hold what."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from clanker.prep.file_scan import FileScan, flattened, normal_name
from clanker.prep.records.conversations import (
    Conversation,
    as_turns,
    conversation,
    exchange_turns,
)

JOINER = "\n\n"  # between the paragraphs of a list, and between several fields
MISSING = object()


def look_up(record: dict[str, Any], name: str) -> Any:
    """A field's value, whatever its letter case, or else MISSING."""
    if name in record:
        return record[name]
    fields = flattened(record)
    matches = (value for key, value in fields.items() if normal_name(key) == normal_name(name))
    return fields[name] if name in fields else next(matches, MISSING)


@dataclass(frozen=True)
class Exchange:
    """The fields of a record that is one prompt and its answer."""

    prompt: str
    extra: str | None  # Alpaca's `input`
    answer: str

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in (self.prompt, self.extra, self.answer) if name)


@dataclass(frozen=True)
class Layout:
    """A record is read by the first of these that it has: messages, an exchange, or text."""

    text: tuple[str, ...]  # joined
    messages: tuple[str, ...] = ()  # any one of them
    exchange: Exchange | None = None
    system: str | None = None  # a system prompt that stands beside the turns

    @property
    def fields(self) -> tuple[str, ...]:
        exchange = self.exchange.fields if self.exchange else ()
        return (*self.text, *self.messages, *exchange, *filter(None, [self.system]))

    def documents(self, record: Any, place: str, scan: FileScan) -> Iterator[str | Conversation]:
        if not isinstance(record, dict):
            return _value_documents(record, place, scan)
        is_plain = (
            not self.exchange and len(self.text) == 1 and record.keys().isdisjoint(self.messages)
        )
        if is_plain and isinstance(value := record.get(self.text[0]), str):  # the usual case
            return scan.document(value, place)
        if turns := self._turns(record):
            return conversation(self._system_turn(record, turns) + turns, place, scan)
        values = [look_up(record, name) for name in self.text]
        if MISSING in values:
            return self._without_text(record, self.text[values.index(MISSING)], place, scan)
        if len(values) == 1:
            return _value_documents(values[0], place, scan)
        return _value_documents(list(map(_as_part, values)), place, scan)

    def _turns(self, record: dict[str, Any]) -> list[Any] | None:
        for name in self.messages:
            if name in record and (turns := as_turns(record[name])):
                return turns
        if self.exchange is None or (answer := look_up(record, self.exchange.answer)) is MISSING:
            return None
        extra = look_up(record, self.exchange.extra) if self.exchange.extra else None
        prompt = look_up(record, self.exchange.prompt)
        return exchange_turns(prompt, extra, answer) if prompt or answer else None

    def _system_turn(self, record: dict[str, Any], turns: list[Any]) -> list[Any]:
        system = record.get(self.system or "")
        repeated = isinstance(turns[0], dict) and system in turns[0].values()
        is_given = isinstance(system, str) and system.strip() and not repeated
        return [{"role": "system", "content": system}] if is_given else []

    def _without_text(
        self, record: dict[str, Any], name: str, place: str, scan: FileScan
    ) -> Iterator[str]:
        held = [field for field in self.fields if field in record and field not in self.text]
        if not held:
            scan.bad(place, f"the record has no field {name!r}")
        elif any(record[field] for field in held):
            scan.bad(place, f"{', '.join(map(repr, held))} is not a whole conversation")
        else:
            scan.skipped["empty records"] += 1
        return iter(())


def _value_documents(value: object, place: str, scan: FileScan) -> Iterator[str | Conversation]:
    if isinstance(value, list) and not scan.for_prompts and (turns := as_turns(value)):
        return conversation(turns, place, scan)
    return scan.document(_joined(value), place)


def _joined(value: object) -> object:
    """A list of paragraphs as one text. Anything else is returned as it is."""
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return JOINER.join(item for item in value if item and not item.isspace())
    return value


def _as_part(value: object) -> object:
    """One of several joined fields, which may well be a number, such as an answer."""
    return f"{value:.15g}" if type(value) in (int, float) else _joined(value)
