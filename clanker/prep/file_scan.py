"""What all formats share: the limits on a record, and the tally of what was chosen and skipped."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError

MAX_RECORD_CHARS = 32_000_000
MAX_NESTING = 100
TEXT_NAMES = ("text", "content", "contents", "body", "document", "raw_content", "article", "code")
JOINER = "\n\n"  # between the paragraphs of a list, and between several fields
MISSING = object()
LEFT_OUT = "left out: "  # in a tally of what was skipped, marks a part of a record
_MOST_NAMED = 50  # of the fields that one file leaves out

_SURROGATE = re.compile("[\ud800-\udfff]")

Records = Iterator[tuple[Any, str]]  # each with its place in the file, such as "line 3"


def normal_name(name: str) -> str:
    return name.strip().casefold()


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The record's fields, with nested ones under dotted names."""
    fields = {}
    for name, item in record.items():
        fields[prefix + name] = item
        if isinstance(item, dict) and prefix.count(".") < MAX_NESTING:
            fields.update(flattened(item, f"{prefix}{name}."))
    return fields


def look_up(record: dict[str, Any], name: str) -> Any:
    """A field's value, whatever its letter case, or else MISSING."""
    if name in record:
        return record[name]
    fields = flattened(record)
    matches = (value for key, value in fields.items() if normal_name(key) == normal_name(name))
    return fields[name] if name in fields else next(matches, MISSING)


def is_blank(value: object) -> bool:
    """NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | dict) and not value) or value != value


def parts_left_out(skipped: Iterable[str]) -> list[str]:
    return sorted(name.removeprefix(LEFT_OUT) for name in skipped if name.startswith(LEFT_OUT))


def excerpt(text: str, chars: int = 100) -> str:
    """The start of a text, quoted, on one line."""
    return repr(text[:chars]) + ("..." if len(text) > chars else "")


@dataclass
class FileScan:
    """One pass over one file."""

    name: str
    options: StoredOptions
    for_prompts: bool = False  # a `prompt` field is then the text, and not half a conversation
    skipped: Counter[str] = field(default_factory=Counter)
    share_read: Callable[[], float] = lambda: 0.0
    choice: str = ""  # what is taken from the file, in words
    remarks: list[str] = field(default_factory=list)  # how it is read, such as "no header"
    notices: list[str] = field(default_factory=list)  # what the user should know of it
    _named: set[str] = field(default_factory=set)  # the fields that are known to be left out

    def leave_out(self, what: str) -> None:
        """Note a part of a record that reaches no token."""
        if self.options.reads_every_field:
            self.skipped[LEFT_OUT + (what if len(self.skipped) < _MOST_NAMED else "others")] = 1

    def leave_out_fields(self, record: dict[str, Any], used: Collection[str]) -> None:
        for name in record.keys() - self._named - set(used):
            is_used = any(normal_name(name) == normal_name(each).split(".")[0] for each in used)
            if not is_used and not is_blank(record[name]):
                self.leave_out(f"the field {name[:40]!r}")
                if len(self._named) < _MOST_NAMED:
                    self._named.add(name)

    def bad(self, place: str, cause: str) -> None:
        """Stop at a malformed record, or count it."""
        if not self.options.skip_bad:
            raise malformed(f"{self.name}, {place}", cause)
        self.skipped["malformed records"] += 1

    def too_large(self, place: str) -> UsageError:
        return UsageError(
            f"{self.name}, {place}: a record is over the limit of {MAX_RECORD_CHARS:,} "
            "characters. Split it, or save it as a plain text file, which may have any size."
        )

    def document(self, value: object, place: str) -> Iterator[str]:
        """Yield `value` if it is text that is not blank. Otherwise count it, or stop."""
        if value is None or (isinstance(value, str) and (not value or value.isspace())):
            self.skipped["empty records"] += 1
        elif not isinstance(value, str):
            self.bad(place, f"the text is not a string, but {type(value).__name__}")
        elif len(value) > MAX_RECORD_CHARS:
            raise self.too_large(place)
        else:
            yield self.whole_characters(value)

    def whole_characters(self, text: str) -> str:
        """JSON can spell half a surrogate pair, which is no character."""
        if text.isascii():
            return text
        try:
            text.encode()
        except UnicodeEncodeError:
            text, count = _SURROGATE.subn("\ufffd", text)
            self.skipped["half characters (replaced by U+FFFD)"] += count
        return text


def malformed(where: str, cause: str) -> UsageError:
    cause = cause.rstrip(".")
    return UsageError(f"{where}: {cause}. Fix it, or pass --skip-bad to skip such records.")
