"""A run on the volume, seen from the laptop: no container is started to read it."""

import importlib.util
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clanker.cloud.advice import LISTING_ADVICE
from clanker.cloud.ledger import BILLS, Account
from clanker.errors import DamagedError, UsageError
from clanker.manifest import decode_manifest
from clanker.recipe.files import parse_recipe
from clanker.recipe.schema import Recipe
from clanker.runs.status import Status, status_of
from clanker.runs.view import RunView
from clanker.storage.checkpoint import MANIFEST_FILE, RECIPE_FILE, Checkpoint
from clanker.storage.metrics import Event, parse_metrics
from clanker.storage.receiving import choose_step, receive_run, receive_weights
from clanker.storage.records import RUN_FORMAT, CheckpointRecord, RunRecord
from clanker.storage.run import FAILURE_FILE, LOCK_FILE, LOG_FILE, METRICS_FILE, RUN_FILE, RunFolder

_READERS = 16


class RemoteFiles(Protocol):
    def names(self, folder: str) -> list[str]:
        """Empty if there is no such folder."""

    def chunks(self, path: str) -> Iterator[bytes]:
        """Raises FileNotFoundError."""

    def upload(self, files: dict[str, Path]) -> None: ...
    def remove(self, folder: str) -> None: ...


@dataclass(frozen=True)
class VolumeRun:
    files: RemoteFiles
    name: str

    def recipe(self) -> Recipe | None:
        content = self._read(f"{self.name}/{RECIPE_FILE}")
        return parse_recipe(content, f"of {self.name}") if content else None

    def account(self) -> Account:
        folder = f"{BILLS}/{self.name}"
        names = (name for name in self.files.names(folder) if name.endswith(".json"))
        with ThreadPoolExecutor(_READERS) as pool:  # a long chain has hundreds of bills
            return Account.of(pool.map(lambda name: self._read(f"{folder}/{name}"), names))

    def exists(self) -> bool:
        return bool(self._read(f"{self.name}/{RUN_FILE}"))

    def missing_error(self) -> UsageError:
        return UsageError(f"There is no run {self.name} on the volume. {LISTING_ADVICE}")

    def has_checkpoint(self) -> bool:
        return bool(self._checkpoints())

    def status(self, running: bool, *, with_metrics: bool = True) -> Status:
        run = self._record(running)
        return self._status(run, running, self._events() if with_metrics else [], self._newest())

    def view(self, running: bool) -> RunView:
        run = self._record(running)
        recipe = parse_recipe(self._read(f"{self.name}/{RECIPE_FILE}"), f"of {self.name}")
        events, newest = self._events(), self._newest()
        status = self._status(run, running, events, newest)
        return RunView(status, events, recipe, self.account().spent, run)

    def log_tail(self, count: int) -> str:
        lines = self._read(f"{self.name}/{LOG_FILE}").decode(errors="replace").splitlines()
        return "\n".join(lines[-count:])

    def download(self, out: Path, step: int | None, whole: bool) -> Checkpoint:
        if not (checkpoints := self._checkpoints()) and not self.exists():
            raise self.missing_error()
        record = choose_step(checkpoints, step)
        folder = RunFolder(Path(self.name)).folder_for(record.counters.step).as_posix()

        def download(name: str, to: Path) -> None:
            try:
                with to.open("wb") as file:
                    file.writelines(self.files.chunks(f"{folder}/{name}"))
            except FileNotFoundError:
                raise UsageError(f"{folder} was replaced by a newer one. Try again.") from None

        if not whole:
            return receive_weights(record, out, download)
        can_lock = importlib.util.find_spec("filelock") is not None
        if not can_lock and (out / LOCK_FILE).exists():
            raise UsageError(
                f"A trainer on this machine has used {out}, and may be doing so now. Give another "
                "folder, or `pip install filelock` so that this command can tell."
            )
        metrics = self._read(f"{self.name}/{METRICS_FILE}")
        return receive_run(record, out, download, metrics, lock=can_lock)

    def _record(self, running: bool) -> RunRecord:
        if not (content := self._read(f"{self.name}/{RUN_FILE}")):
            if running:
                raise UsageError(f"{self.name} has no status yet: its data is being prepared.")
            raise self.missing_error()
        return decode_manifest(content, RunRecord, RUN_FORMAT, RUN_FILE)

    def _status(
        self, run: RunRecord, running: bool, events: list[Event], newest: CheckpointRecord | None
    ) -> Status:
        failure = self._read(f"{self.name}/{FAILURE_FILE}").decode(errors="replace") or None
        return status_of(run, newest, events, running, failure)

    def _events(self) -> list[Event]:
        return parse_metrics(self._read(f"{self.name}/{METRICS_FILE}").splitlines())

    def _newest(self) -> CheckpointRecord | None:
        return next(iter(self._checkpoints()), None)

    def _checkpoints(self) -> list[CheckpointRecord]:
        records = []
        for folder in self.files.names(self.name):
            if folder.startswith("step-"):
                content = self._read(f"{self.name}/{folder}/{MANIFEST_FILE}")
                try:
                    records.append(decode_manifest(content, CheckpointRecord, RUN_FORMAT, folder))
                except DamagedError:
                    continue
        return sorted(records, key=lambda record: -record.lineage.serial)

    def _read(self, path: str) -> bytes:
        try:
            return b"".join(self.files.chunks(path))
        except FileNotFoundError:
            return b""
