"""How version 0.1 chose the text of a file. Its runs rebuild their tokens by these rules.

They must never change, although they are often wrong. New data does not use them.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clanker.errors import UsageError
from clanker.prep.file_scan import MISSING, FileScan, Records, flattened, look_up, normal_name

_NAMES = ("text", "content", "contents", "body", "document", "raw_content", "article", "code")
_RECORDS_TO_FIND_FIELD = 10


@dataclass(frozen=True)
class OneField:
    """As `Layout`, for one field that must hold a string."""

    fields: tuple[str]

    def reads(self, name: str) -> bool:
        return name in self.fields

    def documents(self, record: Any, place: str, scan: FileScan) -> Iterator[str]:
        value = look_up(record, self.fields[0]) if isinstance(record, dict) else record
        if value is MISSING:
            scan.bad(place, f"the record has no field {self.fields[0]!r}")
        else:
            yield from scan.document(value, place)


def named_field(names: Sequence[str], scan: FileScan) -> str | None:
    """The one of `names` that was asked for, or that has a usual name."""
    asked = scan.options.text_fields
    wanted = asked[0] if asked else _NAMES[0]
    if wanted in names:
        return wanted
    matches = [name for name in names if normal_name(name) == normal_name(wanted)]
    if not matches and not asked:
        matches = [name for name in names if normal_name(name) in _NAMES]
    return matches[0] if len(matches) == 1 else None


def choose_field(names: Sequence[str], string_names: Sequence[str], scan: FileScan) -> OneField:
    found = named_field(names, scan)
    if found is None and len(string_names) == 1 and not scan.options.text_fields:
        found = string_names[0]
    if found is None:
        raise no_field(scan)
    scan.choice = f"text in {found!r}"
    return OneField((found,))


def no_field(scan: FileScan) -> UsageError:
    return UsageError(f"{scan.name} lacks the text field that this data was made from.")


def read_json_records(records: Records, scan: FileScan) -> Iterator[str]:
    seen, holds_text = [], dict[str, bool]()
    for record, place in itertools.islice(records, _RECORDS_TO_FIND_FIELD):
        seen.append((record, place))
        for name, item in (flattened(record) if isinstance(record, dict) else {}).items():
            holds_text[name] = holds_text.get(name, False) or isinstance(item, str)
        if named_field(list(holds_text), scan) is not None:
            break
    layout = OneField(((scan.options.text_fields or _NAMES)[0],))
    if holds_text:
        layout = choose_field(list(holds_text), [n for n in holds_text if holds_text[n]], scan)
    for record, place in itertools.chain(seen, records):
        yield from layout.documents(record, place, scan)
