"""Plain text. A file is one document, unless --split-on cuts it or it is longer than any book."""

import re
from collections.abc import Iterator
from typing import IO

from clanker.prep.file_scan import MAX_RECORD_CHARS, FileScan

DOCUMENT_CHARS = 4_000_000
_USUAL_SEPARATOR = re.compile(r"<\|end_?of_?text\|>", re.IGNORECASE)
_SEPARATORS_TO_NOTICE = 3
_LEADING_BLANK = re.compile(r"\A(\s*\n| (?! ))")


def last_break(text: str, start: int, stop: int) -> int:
    """Just past the last paragraph, line or word that ends between the two, or else `stop`."""
    for separator in ("\n\n", "\n", " "):
        if (found := text.rfind(separator, start, stop)) >= 0:
            return found + len(separator)
    return stop


def read_text(file: IO[str], scan: FileScan) -> Iterator[str]:
    if separator := scan.options.separator:
        scan.choice = f"text split on {separator!r}"
        texts = _split(file, separator, scan)
    else:
        scan.choice = "plain text"
        texts = _whole(file, scan)
    for text in texts:
        yield from scan.document(text, "its text")


def _whole(file: IO[str], scan: FileScan) -> Iterator[str]:
    text = file.read(DOCUMENT_CHARS)
    if len(found := _USUAL_SEPARATOR.findall(text)) >= _SEPARATORS_TO_NOTICE:
        scan.notices.append(
            f"{scan.name} is full of {found[0]}, which is read as ordinary text. If it "
            f"separates documents, pass --split-on '{found[0]}'."
        )
    while len(text) == DOCUMENT_CHARS:
        cut = last_break(text, DOCUMENT_CHARS // 2, DOCUMENT_CHARS)
        yield text[:cut]
        text = text[cut:] + file.read(cut)
    yield text


def _split(file: IO[str], separator: str, scan: FileScan) -> Iterator[str]:
    """The texts between separators, without the white space that sets a separator off."""
    rest, not_found = "", f"--split-on {separator!r} is not found in {scan.name}."
    scan.notices.append(not_found)
    while block := file.read(DOCUMENT_CHARS // 4):
        *whole, rest = (rest + block).split(separator)
        if whole and not_found in scan.notices:
            scan.notices.remove(not_found)
        yield from filter(None, map(_trimmed, whole))
        if len(rest) > DOCUMENT_CHARS + len(separator):
            cut = last_break(rest, DOCUMENT_CHARS // 2, DOCUMENT_CHARS)
            yield _trimmed(rest[:cut])
            rest = rest[cut:]
    yield from filter(None, [_trimmed(rest)])


def _trimmed(text: str) -> str:
    """Without blank lines around it. The first line keeps its indentation."""
    return _LEADING_BLANK.sub("", text, count=1).rstrip()


def bounded_lines(file: IO[str], scan: FileScan) -> Iterator[str]:
    """A line past the limit is refused before more of it is read."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            raise scan.too_large(f"line {number}")
        yield line
