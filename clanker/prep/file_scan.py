"""What all formats share: the limits on a record, and the tally of what was chosen and skipped."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError

MAX_RECORD_CHARS = 32_000_000
MAX_NESTING = 100
TEXT_NAMES = ("text", "content", "contents", "body", "document", "raw_content", "article", "code")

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
