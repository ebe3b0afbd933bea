"""From the bytes of a user's file to its text. Data, prompts and recipes are all read here.

Neither the compression nor the encoding is ever guessed. The standard library is enough for all
but zstd, so a laptop that has only Modal can read recipes and prompts.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from clanker.errors import UsageError

_BLOCK_BYTES = 1 << 16
SAVE_AS_UTF8 = "Save it as UTF-8."


@contextmanager
def _open_zstd(file: IO[bytes]) -> Iterator[Any]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        yield zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
    except zstd.ZstdError as error:
        raise OSError(str(error)) from None


# The signature decides, since browsers decompress a file and keep its name. The libraries that
# choose for their caller go by the suffix, take text that starts "BZh" for bzip2, or miss pzstd.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"": nullcontext,
}


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """The content of a seekable file, from its start. `name` is for messages."""
    try:
        file.seek(0)
        head = file.read(10)
        file.seek(0)
        signature = next(pattern for pattern in _DECOMPRESSORS if re.match(pattern, head))
        with _DECOMPRESSORS[signature](file) as content:
            yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut off ({error})"
        raise UsageError(f"{name} cannot be read: {cause}.") from None


@contextmanager
def decoded(
    file: IO[bytes], name: str, stated: str | None = None, remedy: str = SAVE_AS_UTF8
) -> Iterator[io.TextIOWrapper]:
    """The text of a seekable file, with every kind of line ending read as a newline.

    `stated` is its encoding if it is not Unicode. `remedy` ends the message if it is neither.
    """
    encoding = _encoding_of(file, name, stated, remedy)
    with decompressed(file, name) as content:
        try:
            yield io.TextIOWrapper(content, encoding)
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f" near {error.object[max(error.start - 20, 0) : error.end + 20]!r}"
            label = encoding.removesuffix("-sig").upper()
            raise UsageError(f"{name} is not {label}{near}. {remedy}") from None


def decode(content: bytes, name: str, newline: str | None = None) -> str:
    """The text of a small file. `newline` is as for `open`."""
    with decoded(io.BytesIO(content), name) as text:
        text.reconfigure(newline=newline)
        return text.read()


def is_seven_bit(encoding: str | None) -> bool:
    """Whether it spells other scripts in ASCII, so that its files are also valid UTF-8."""
    return codecs.lookup(encoding or "utf-8").name.startswith(("iso2022", "hz", "utf-7"))


def _encoding_of(file: IO[bytes], name: str, stated: str | None, remedy: str) -> str:
    """A rebuild must give the same tokens, so these rules cannot give way to a detector's."""
    with decompressed(file, name) as content:
        head = content.read(_BLOCK_BYTES)
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if stated and codecs.lookup(stated).name.startswith(("utf-16", "utf-32")) and b"\0" in head:
        return stated
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if even + odd > len(head) // 4 and min(even, odd) * 20 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"  # Latin text with no byte-order mark
    if head.startswith(b"PK\x03\x04") or (even + odd) * 100 > len(head):
        raise UsageError(
            f"{name} does not look like text. If it is an archive, unpack it, and if it is a "
            f"spreadsheet, export it as CSV. If it is text: {remedy}"
        )
    if stated and is_seven_bit(stated) and _is_valid(file, name, "ascii"):
        return stated
    # --encoding must not garble the Unicode files of a mixed folder.
    return stated if stated and not _is_valid(file, name, "utf-8") else "utf-8"


def _is_valid(file: IO[bytes], name: str, encoding: str) -> bool:
    with decompressed(file, name) as content:
        try:
            for _ in codecs.iterdecode(iter(lambda: content.read(_BLOCK_BYTES), b""), encoding):
                pass
        except UnicodeDecodeError:
            return False
    return True
