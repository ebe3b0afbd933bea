"""reach.json: for each set of weights, the longest context at which they were measured to work."""

import json
from contextlib import suppress
from pathlib import Path

from clanker.serialization.manifest import write_file

REACH_FILE = "reach.json"


def _read(folder: Path) -> dict[str, int]:
    with suppress(OSError, ValueError, AttributeError):
        table = json.loads((folder / REACH_FILE).read_bytes())
        return {digest: reach for digest, reach in table.items() if type(reach) is int}
    return {}


def read_reach(folder: Path, weights_sha256: str) -> int | None:
    return _read(folder).get(weights_sha256)


def record_reach(folder: Path, weights_sha256: str, reach: int) -> None:
    write_file(folder / REACH_FILE, json.dumps({**_read(folder), weights_sha256: reach}).encode())
