"""Standard output and error that cannot fail or block, for the commands that train."""

import io
import os
import select
import sys

_TIMEOUT_SECONDS = 2.0
_CHUNK_BYTES = 256  # a terminal or a pipe that is ready takes this much without blocking


class _LossyStream(io.TextIOBase):
    """Drops what its reader will not take: a closed terminal or pipe, or a frozen connection."""

    encoding = "utf-8"

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.is_dropping = False

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        rest = text.encode(self.encoding, "backslashreplace")
        try:
            while rest and self._is_ready():
                rest = rest[os.write(self._descriptor, rest[:_CHUNK_BYTES]) :]
        except OSError:
            pass
        if text:
            self.is_dropping = bool(rest)
        return len(text)

    def _is_ready(self) -> bool:
        seconds = 0 if self.is_dropping else _TIMEOUT_SECONDS
        return os.name != "posix" or bool(select.select([], [self._descriptor], [], seconds)[1])


def protect_output() -> None:
    """From now on, nothing that happens to the reader of our output changes what we do."""
    sys.stdout, sys.stderr = _LossyStream(1), _LossyStream(2)


def output_is_lost() -> bool:
    return any(getattr(stream, "is_dropping", False) for stream in (sys.stdout, sys.stderr))


def fill_closed_streams() -> None:
    """A standard stream that was closed at the start would give its number to one of our files."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, sys.stderr = sys.stdout or _LossyStream(1), sys.stderr or _LossyStream(2)
