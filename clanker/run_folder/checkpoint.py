"""A checkpoint's folder: its manifest, its files, and the order in which they come and go.

The manifest is written last and deleted first, so a partial checkpoint is never read. A marker file
in the folder tells an interrupted save or removal from a checkpoint that lost its manifest.
"""

import contextlib
import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path

from clanker.run_folder.records import RUN_FORMAT, CheckpointRecord
from clanker.serialization.manifest import read_manifest, verify_files, write_manifest
from clanker.system.disk import link_or_copy

MANIFEST_FILE = "manifest.json"
RECIPE_FILE = "recipe.toml"
WEIGHTS_PREFIX = "weights"
OPTIMIZER_PREFIX = "optimizer"
ANSWERS_PREFIX = "answers"  # a drafter's training data, which its parent wrote
_UNFINISHED_MARKER = ".unfinished"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: CheckpointRecord

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read the manifest alone. Call `verify` before trusting the other files."""
        return cls(path, read_manifest(path / MANIFEST_FILE, CheckpointRecord, RUN_FORMAT))

    @classmethod
    def commit(cls, path: Path, record: CheckpointRecord) -> "Checkpoint":
        """Write the manifest, which makes the files already in `path` a checkpoint."""
        write_manifest(path / MANIFEST_FILE, record, RUN_FORMAT)
        (path / _UNFINISHED_MARKER).unlink(missing_ok=True)
        return cls(path, record)

    @property
    def step(self) -> int:
        return self.record.counters.step

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.record.files.values())

    def tensor_files(self, prefix: str) -> list[Path]:
        return [self.path / name for name in self.record.files if name.startswith(prefix)]

    def verify(self, *, weights_only: bool = False) -> None:
        record = without_optimizer(self.record) if weights_only else self.record
        verify_files(self.path, record.files)

    def copy_weights(self, path: Path, val_nelbo: float | None = None) -> "Checkpoint":
        """Copy all but the optimizer's state, by hard links where they work."""
        record = dataclasses.replace(without_optimizer(self.record), val_nelbo=val_nelbo)
        begin_checkpoint(path)
        for name in record.files:
            link_or_copy(self.path / name, path / name)
        return Checkpoint.commit(path, record)


def without_optimizer(record: CheckpointRecord) -> CheckpointRecord:
    """And without whatever else only training needs."""
    prefixes = (OPTIMIZER_PREFIX, ANSWERS_PREFIX)
    files = {name: file for name, file in record.files.items() if not name.startswith(prefixes)}
    return dataclasses.replace(record, files=files)


def begin_checkpoint(path: Path) -> None:
    remove_checkpoint(path)
    path.mkdir()
    (path / _UNFINISHED_MARKER).touch()


def is_unfinished(path: Path) -> bool:
    """Whether a save or a removal was cut short here, or is going on."""
    try:
        names = {file.name for file in path.iterdir()}
    except FileNotFoundError:
        return True
    return MANIFEST_FILE not in names and (_UNFINISHED_MARKER in names or not names)


def remove_checkpoint(path: Path) -> None:
    if not path.exists():
        return
    with contextlib.suppress(OSError):  # a full disk must not prevent what frees it
        (path / _UNFINISHED_MARKER).touch()
    (path / MANIFEST_FILE).unlink(missing_ok=True)
    for file in path.iterdir():
        if file.name != _UNFINISHED_MARKER and file.is_file():
            file.unlink()
    shutil.rmtree(path)
