"""Hashes: of files and tables, to verify them, and of counters, to seed random draws."""

import hashlib
import json
from pathlib import Path

from clanker.serialization.tables import Table


def sha256_of_file(path: Path) -> str:
    digest = hashlib.sha256()  # a laptop that drives Modal may predate hashlib.file_digest
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def sha256_of_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sha256_of_table(table: Table) -> str:
    return sha256_of_content(json.dumps(table, sort_keys=True).encode())


def derive_seed(*parts: object) -> int:
    """A seed that is a pure function of what it is for, so that it need not be stored."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
