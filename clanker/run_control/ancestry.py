"""The user's own runs that a run descends from, wherever they can still be read."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clanker.errors import ClankerError
from clanker.run_control.reader import FolderReader, MirrorReader, RunReader
from clanker.run_control.view import RunView
from clanker.run_folder.lookup import is_hub_id, runs_in
from clanker.run_folder.records import RunRecord
from clanker.run_folder.run import RUN_FILE, RunFolder


@dataclass(frozen=True)
class Ancestry:
    runs: list[RunView]  # the oldest first, and the run itself last

    @property
    def origin(self) -> str | None:
        """The model that the oldest began from."""
        return self.runs[0].record.init_from

    @property
    def is_whole(self) -> bool:
        """False if the oldest began from a model of ours whose run was not found."""
        parent = self.runs[0].record.parent
        return parent is None or parent.run_id is None

    @property
    def dollars(self) -> float | None:
        priced = [run.dollars for run in self.runs if run.dollars is not None]
        return sum(priced) if priced else None


def ancestry_of(run: RunView, root: Path) -> Ancestry:
    """`root` is the folder of runs, where a parent is looked for that has moved or is an export."""
    runs = [run]
    while (parent := _parent_of(runs[0].record, root)) is not None:
        if parent.record.id in (each.record.id for each in runs):
            break
        runs.insert(0, parent)
    return Ancestry(runs)


def _parent_of(record: RunRecord, root: Path) -> RunView | None:
    if record.init_from is None:
        return None
    run_id = record.parent and record.parent.run_id
    with suppress(ClankerError):  # the Hub may be out of reach
        for reader in _places(record.init_from, root if run_id else None):
            with suppress(ClankerError):
                if run_id in (None, reader.record().id):
                    return reader.view()
    return None


def _places(init_from: str, root: Path | None) -> Iterator[RunReader]:
    """With no `root` the parent's run is not known by its id, so only its own place counts."""
    path = Path(init_from)
    is_checkpoint = path.name.startswith(("step-", "best-", "finished-"))
    folders = [path.parent if is_checkpoint else path]
    if root is not None:
        folders += [root / name for name in runs_in(root)]
    yield from (FolderReader(RunFolder(each)) for each in folders if (each / RUN_FILE).exists())
    if root is not None and is_hub_id(init_from):
        yield MirrorReader(init_from)
