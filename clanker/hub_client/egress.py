"""Counting the bytes that go to the Hub, for a launcher whose cloud charges for them.

The launcher names a file in the environment, and whichever process uploads adds a line to it.
"""

import os
from pathlib import Path

EGRESS_VARIABLE = "_CLANKER_EGRESS_FILE"


def note_upload(*sources: str) -> None:
    if path := os.environ.get(EGRESS_VARIABLE):
        with Path(path).open("a") as file:
            print(sum(Path(source).stat().st_size for source in sources), file=file)


def uploaded_bytes(path: Path) -> int:
    return sum(map(int, path.read_text().split())) if path.exists() else 0
