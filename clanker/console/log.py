"""Progress messages: timestamped lines on standard error and in a run's log, free of tokens."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger("clanker")

_ACCESS_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{16,}|(?<=Bearer )[\w.~+/=-]+")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redact(text: str) -> str:
    """Hide anything that looks like an access token."""
    return _ACCESS_TOKEN.sub("[hidden]", text)


def printable(text: str) -> str:
    """Spell out control characters other than tab and newline, so no terminal acts on them."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(size_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes / 1e3:.1f} kB"


def format_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"


def format_table(rows: Sequence[Sequence[str]], indent: int = 0) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(" " * indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        message = printable(redact(super().format(record)))
        return f"{self.formatTime(record, self.datefmt)} {label}{message}"


class _StderrHandler(logging.Handler):
    """Looks standard error up for each line, since a live display puts itself in between."""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "on_display", False):  # else the user sees it in another form
            with suppress(OSError, ValueError):  # a closed terminal must not cost the last save
                sys.stderr.write(self.format(record) + "\n")
                sys.stderr.flush()


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the line is lost, and the next save reports the cause."""


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = _StderrHandler()
    handler.setFormatter(_Formatter(datefmt="%H:%M:%S"))
    log.handlers = [handler]
    log.setLevel(level)
    log.propagate = False


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Formatter(datefmt="%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
