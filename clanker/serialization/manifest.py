"""Manifests: the JSON file, written last, that makes a folder's other files exist.

A manifest carries a format version, the size and SHA-256 of each file, and a checksum of itself.
Readers verify all three, so nothing depends on a rename having been atomic.
"""

import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from clanker.errors import DamagedError, UsageError, unreadable_as
from clanker.serialization.hashes import sha256_of_file, sha256_of_table
from clanker.serialization.tables import from_table, to_table

T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"


@dataclass(frozen=True)
class FileRecord:
    size_bytes: int
    sha256: str


def record_file(path: Path) -> FileRecord:
    """Flush a finished file to the disk, and describe it for a manifest."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return FileRecord(path.stat().st_size, sha256_of_file(path))


def write_file(path: Path, content: bytes) -> None:
    """Replace a small file, so that a kill leaves the old content or the new."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def encode_manifest(record: object, format_version: int) -> bytes:
    table = {"format": format_version, **to_table(record)}
    return json.dumps({**table, "checksum": sha256_of_table(table)}, indent=1).encode() + b"\n"


def decode_manifest(content: bytes, cls: type[T], format_version: int, where: str) -> T:
    try:
        table = json.loads(content)
    except ValueError as error:
        raise DamagedError(f"{where} is damaged: it is not JSON ({error}).") from None
    if not isinstance(table, dict) or table.pop("checksum", None) != sha256_of_table(table):
        raise DamagedError(f"{where} is damaged: it does not match its own checksum.")
    found = table.pop("format")
    if found > format_version:
        raise UsageError(
            f"{where} has format {found}, and this version of clanker reads up to format "
            f"{format_version}. Upgrade clanker."
        )
    return from_table(cls, table, where)


def write_manifest(path: Path, record: object, format_version: int) -> None:
    write_file(path, encode_manifest(record, format_version))


def read_manifest(path: Path, cls: type[T], format_version: int) -> T:
    with unreadable_as(DamagedError, path):
        content = path.read_bytes()
    return decode_manifest(content, cls, format_version, str(path))


def verify_files(
    folder: Path, files: Mapping[str, FileRecord], names: Iterable[str] | None = None
) -> None:
    """Check `names` (by default every file) against their records, or raise DamagedError."""
    with ThreadPoolExecutor() as pool:  # hashlib releases the interpreter lock
        chosen = files if names is None else names
        list(pool.map(lambda name: _verify_file(folder, name, files[name]), chosen))


def _verify_file(folder: Path, name: str, record: FileRecord) -> None:
    path = folder / name
    if path.name != name:
        raise DamagedError(f"The manifest in {folder} lists {name!r}, which is outside it.")
    with unreadable_as(DamagedError, path):
        size_bytes = path.stat().st_size
        if size_bytes != record.size_bytes:
            raise DamagedError(f"{path} has {size_bytes} bytes instead of {record.size_bytes}.")
        if sha256_of_file(path) != record.sha256:
            raise DamagedError(f"{path} was changed or damaged: its SHA-256 is not the one saved.")
