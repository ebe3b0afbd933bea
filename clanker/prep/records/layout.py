"""How a file's records become documents, once it is settled which fields hold the text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from clanker.data.messages import Conversation
from clanker.prep.file_scan import JOINER, MISSING, FileScan, look_up
from clanker.prep.records.conversations import ConversationReader
from clanker.prep.records.legacy_conversations import LegacyReader
from clanker.prep.records.turns import as_turns

Reader = ConversationReader | LegacyReader


def reader_for(scan: FileScan, asked: str | None = None) -> Reader:
    if scan.options.reads_every_field:
        return ConversationReader(asked)
    return LegacyReader((asked,) if asked else ())


@dataclass(frozen=True)
class Layout:
    """A record is a conversation if the `reader` finds one, and otherwise text."""

    text: tuple[str, ...]  # joined
    reader: Reader | None = None

    def reads(self, name: str) -> bool:
        return name in self.text or (self.reader is not None and self.reader.reads(name))

    def documents(self, record: Any, place: str, scan: FileScan) -> Iterable[str | Conversation]:
        if not isinstance(record, dict):
            return _value_documents(record, place, scan)
        if self.reader and (found := self.reader.documents(record, place, scan)) is not None:
            return found
        values = [look_up(record, name) for name in self.text]
        if MISSING in values:
            self._count_without_text(record, self.text[values.index(MISSING)], place, scan)
            return ()
        if len(record) > len(values):
            scan.leave_out_fields(record, self.text)
        if len(values) == 1:
            return _value_documents(values[0], place, scan)
        return _value_documents(list(map(_as_part, values)), place, scan)

    def _count_without_text(
        self, record: dict[str, Any], name: str, place: str, scan: FileScan
    ) -> None:
        held = [field for field in record if self.reads(field) and field not in self.text]
        if not held:
            scan.bad(place, f"the record has no field {name!r}")
        elif self.reader and self.reader.is_unanswered(record):
            scan.skipped["conversations without an answer"] += 1
        elif any(record[field] for field in held):
            scan.bad(place, f"{', '.join(map(repr, held))} is not a whole conversation")
        else:
            scan.skipped["empty records"] += 1


def _value_documents(value: object, place: str, scan: FileScan) -> Iterator[str | Conversation]:
    if isinstance(value, list) and not scan.for_prompts and (turns := as_turns(value)):
        return reader_for(scan).of_turns(turns, place, scan)
    return scan.document(_joined(value), place)


def _joined(value: object) -> object:
    """A list of paragraphs as one text. Anything else is returned as it is."""
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return JOINER.join(item for item in value if item and not item.isspace())
    return value


def _as_part(value: object) -> object:
    """One of several joined fields, which may well be a number, such as an answer."""
    return f"{value:.15g}" if type(value) in (int, float) else _joined(value)
