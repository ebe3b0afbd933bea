"""The input file formats, a module each: a file in, its documents out, in bounded memory.

A new format is a module here, with its suffixes below and a case in `read_file`. One that holds
records hands them to `records.field_choice.read_records`, which finds their text.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from clanker.data.messages import Conversation
from clanker.errors import UsageError, unreadable_as
from clanker.prep.file_scan import FileScan
from clanker.prep.formats.csv_rows import read_csv
from clanker.prep.formats.json_records import read_json
from clanker.prep.formats.not_text import HEAD_BYTES, refuse_if_not_text
from clanker.prep.formats.text import read_text
from clanker.serialization.text_files import decoded, decompressed, is_seven_bit

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
TEXT = (".txt", ".text", ".md", ".markdown", ".rst")
JSON = (".json", ".jsonl", ".ndjson")
CSV = (".csv", ".tsv")
COLUMNAR = (".parquet", ".pq", ".arrow", ".feather")
RECORD_SUFFIXES = JSON + CSV + COLUMNAR
KNOWN_SUFFIXES = TEXT + RECORD_SUFFIXES
ARCHIVES = (".tar", ".tgz", ".tbz2", ".txz", ".zip", ".7z", ".rar")
TOKEN_FILE_SUFFIX = ".bin"

_NAME_THE_ENCODING = (
    "Name its encoding with --encoding: cp1252 is usual for Western text from Windows, and UTF-16 "
    "or UTF-32 without a byte-order mark needs it too."
)


def suffix_of(name: str) -> str:
    """The suffix that tells the format, which may stand before that of a compression."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


def read_file(path: Path, scan: FileScan, *, shuffle: bool = False) -> Iterator[str | Conversation]:
    """A suffix that we do not know means plain text."""
    with unreadable_as(UsageError, scan.name):
        raw, size_bytes = path.open("rb"), max(path.stat().st_size, 1)
    scan.share_read = lambda: 1.0 if raw.closed else raw.tell() / size_bytes
    suffix, encoding = suffix_of(path.name), scan.options.encoding
    if scan.options.uses_legacy_rules and is_seven_bit(encoding):
        encoding = None  # version 0.1 read such files as UTF-8
    with raw:
        _check(raw, scan, holds_records=suffix in RECORD_SUFFIXES)
        if suffix in COLUMNAR:
            from clanker.prep.formats.parquet import read_columnar  # pyarrow is slow to import

            with decompressed(raw, scan.name) as binary:
                yield from read_columnar(binary, scan, shuffle=shuffle)
            return
        with decoded(raw, scan.name, encoding, _NAME_THE_ENCODING) as file:
            if suffix in JSON:
                yield from read_json(file, suffix, scan)
            elif suffix in CSV:
                yield from read_csv(file, suffix, scan)
            else:
                yield from read_text(file, scan)


def _check(raw: IO[bytes], scan: FileScan, *, holds_records: bool) -> None:
    """Refuse a file that is not text, and note a flag that does not apply to its format."""
    if not scan.options.uses_legacy_rules:
        with decompressed(raw, scan.name) as binary:
            head = binary.read(HEAD_BYTES)
        refuse_if_not_text(head, scan.name, holds_records=holds_records)
    if scan.options.split_on and holds_records:
        scan.notices.append(f"--split-on is for plain text, and leaves {scan.name} as it is.")
    elif scan.options.drops_answers and not holds_records:
        scan.notices.append(
            f"{scan.name} is plain text, which a drafter learns as it is. For the parent to answer "
            "prompts, which teaches more, give JSONL or CSV with a field `prompt`."
        )
    elif scan.options.text_fields and not holds_records:
        scan.notices.append(
            f"--text-field does not apply to {scan.name}, which its suffix makes plain text."
        )
