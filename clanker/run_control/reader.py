"""Reading a run without its weights: from a folder, from its mirror, or from Modal's volume."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from clanker.errors import DamagedError, UsageError
from clanker.hub_mirror.fetching import read_mirror
from clanker.recipe.files import parse_recipe
from clanker.recipe.schema import Recipe
from clanker.run_control.status import Status, status_of
from clanker.run_control.view import RunView
from clanker.run_folder.checkpoint import MANIFEST_FILE, RECIPE_FILE, Checkpoint
from clanker.run_folder.costs import dollars_spent, merged_events, read_events
from clanker.run_folder.lookup import find_path, is_hub_id, similar_runs
from clanker.run_folder.measured_speed import SPEED_FILE, parse_speeds
from clanker.run_folder.metrics import Event, parse_metrics, read_metrics
from clanker.run_folder.records import CheckpointRecord, RunRecord, is_finished
from clanker.run_folder.run import FAILURE_FILE, METRICS_FILE, SCORES_FILE, RunFolder

_RECENT_METRICS_BYTES = 1_000_000
_HASHED_BELOW_BYTES = 100e6  # larger checkpoints are judged by their sizes, to answer at once

Newest = tuple[CheckpointRecord | None, list[str]]  # and warnings, such as of damaged newer ones


class RunReader(ABC):
    """A subclass says how the files are read where it looks. Make a new one to look again."""

    place: str  # for messages

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A file of the run's folder. Empty if there is none."""

    @abstractmethod
    def record(self) -> RunRecord:
        """Raises UsageError if there is no run."""

    @abstractmethod
    def newest(self) -> Newest: ...

    @cached_property
    def is_running(self) -> bool:
        return False

    def recipe(self) -> Recipe:
        if not (content := self.read(RECIPE_FILE)):
            raise DamagedError(f"{self.place}/{RECIPE_FILE} is missing or empty.")
        return parse_recipe(content, f"{self.place}/{RECIPE_FILE}")

    def events(self, *, recent: bool = False) -> list[Event]:
        """A very long run's steps are thinned. With `recent`, older events may be left out."""
        events = parse_metrics(io.BytesIO(self.read(METRICS_FILE)), thin=True)
        return merged_events(events + parse_metrics(self.read(SCORES_FILE).splitlines()))

    def dollars(self, events: Sequence[Event]) -> float | None:
        return dollars_spent(events)

    def status(self, events: Sequence[Event] | None = None) -> Status:
        """From the recent events, unless others are given."""
        record, running = self.record(), self.is_running
        newest, warnings = self.newest()
        failure = self.read(FAILURE_FILE).decode(errors="replace") or None
        events = self.events(recent=True) if events is None else events
        return status_of(record, newest, events, running, failure, warnings)

    def view(self) -> RunView:
        record, events = self.record(), self.events()
        status = self.status(events)
        speed = parse_speeds(self.read(SPEED_FILE)).get(status.weights_sha256 or "")
        return RunView(status, events, self.recipe(), self.dollars(events), record, speed)


class FolderReader(RunReader):
    """A run's folder, or one checkpoint's."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.place = folder, str(folder.path)
        self._is_checkpoint = (folder.path / MANIFEST_FILE).exists()

    @cached_property
    def is_running(self) -> bool:
        return self._folder.is_locked()

    def read(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self._folder.path / name).read_bytes()
        return b""

    def record(self) -> RunRecord:
        if self._is_checkpoint:
            return Checkpoint.open(self._folder.path).record.run
        if (record := self._folder.record()) is None:
            name = self._folder.path.name
            note = " It is still being prepared." if self.is_running else similar_runs(name)
            raise UsageError(f"There is no run in {self.place}.{note}")
        return record

    def newest(self) -> Newest:
        if self._is_checkpoint:
            return Checkpoint.open(self._folder.path).record, []
        damage = self._folder.damaged_manifests()
        for checkpoint in self._folder.checkpoints():
            try:
                _check_quickly(checkpoint)
                return checkpoint.record, damage
            except DamagedError as error:
                if (checkpoint.path / MANIFEST_FILE).exists():  # else it was pruned meanwhile
                    damage.append(str(error))
        return None, damage

    def events(self, *, recent: bool = False) -> list[Event]:
        if recent:
            return read_metrics(self._folder.path / METRICS_FILE, _RECENT_METRICS_BYTES)
        return read_events(self._folder, thin=True)


class MirrorReader(RunReader):
    def __init__(self, repo: str) -> None:
        self.place = repo
        self._newest, self._files = read_mirror(repo)

    def read(self, name: str) -> bytes:
        return self._files.get(name, b"")

    def record(self) -> RunRecord:
        return self._newest.run

    def newest(self) -> Newest:
        note = "A mirror shows its last upload, and cannot tell whether a session is running."
        return self._newest, [] if is_finished(self._newest, self.record().budget) else [note]


def find_run(name: str) -> RunReader:
    """`name` is its folder, its name under checkpoints/, or its mirror."""
    return MirrorReader(name) if is_hub_id(name) else FolderReader(RunFolder(find_path(name)))


def read_status(folder: RunFolder) -> Status:
    return FolderReader(folder).status()


def _check_quickly(checkpoint: Checkpoint) -> None:
    if checkpoint.size_bytes < _HASHED_BELOW_BYTES:
        checkpoint.verify()
    for name, file in checkpoint.record.files.items():
        path = checkpoint.path / name
        if not path.exists() or path.stat().st_size != file.size_bytes:
            raise DamagedError(f"{path} is missing or cut off.")
