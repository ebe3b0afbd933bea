"""A run on the volume, seen from the laptop: no container is started to read it."""

import importlib.util
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from clanker.cloud.ledger import BILLS, Account
from clanker.cloud.services import CloudServices
from clanker.console.suggestions import MODAL_RUN
from clanker.errors import DamagedError, UsageError
from clanker.run_control.reader import Newest, RunReader
from clanker.run_folder.checkpoint import MANIFEST_FILE, Checkpoint
from clanker.run_folder.metrics import Event
from clanker.run_folder.receiving import choose_step, receive_run, receive_weights
from clanker.run_folder.records import RUN_FORMAT, CheckpointRecord, RunRecord, newest_first
from clanker.run_folder.run import (
    LOCK_FILE,
    LOG_FILE,
    METRICS_FILE,
    RUN_FILE,
    SCORES_FILE,
    RunFolder,
)
from clanker.serialization.manifest import decode_manifest

_READERS = 16


class VolumeRun(RunReader):
    def __init__(self, services: CloudServices, name: str) -> None:
        self._services, self._volume = services, services.runs
        self.name = self.place = name

    @cached_property
    def is_running(self) -> bool:
        return self._services.is_alive(self.name)

    def read(self, name: str) -> bytes:
        return self._read(f"{self.name}/{name}")

    def record(self) -> RunRecord:
        if content := self.read(RUN_FILE):
            return decode_manifest(content, RunRecord, RUN_FORMAT, RUN_FILE)
        if self.is_running:
            raise UsageError(f"{self.name} has no status yet: its data is being prepared.")
        raise self.missing_error()

    def newest(self) -> Newest:
        return next(iter(self.checkpoints()), None), []

    def dollars(self, events: Sequence[Event]) -> float:
        return self.account().spent

    def account(self) -> Account:
        folder = f"{BILLS}/{self.name}"
        names = (name for name in self._volume.names(folder) if name.endswith(".json"))
        with ThreadPoolExecutor(_READERS) as pool:  # a long chain has hundreds of bills
            return Account.of(pool.map(lambda name: self._read(f"{folder}/{name}"), names))

    def exists(self) -> bool:
        return bool(self.read(RUN_FILE))

    def missing_error(self) -> UsageError:
        return UsageError(
            f"There is no run {self.name} on the volume. `{MODAL_RUN} list` shows the runs, "
            "and --run names one."
        )

    def log_tail(self, count: int) -> str:
        lines = self.read(LOG_FILE).decode(errors="replace").splitlines()
        return "\n".join(lines[-count:])

    def download(self, out: Path, step: int | None, whole: bool) -> Checkpoint:
        if not (checkpoints := self.checkpoints()) and not self.exists():
            raise self.missing_error()
        record = choose_step(checkpoints, step)
        folder = RunFolder(Path(self.name)).folder_for(record.counters.step).as_posix()

        def download(name: str, to: Path) -> None:
            try:
                with to.open("wb") as file:
                    file.writelines(self._volume.chunks(f"{folder}/{name}"))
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
        metrics = self.read(SCORES_FILE) + self.read(METRICS_FILE)
        return receive_run(record, out, download, metrics, lock=can_lock)

    def checkpoints(self) -> list[CheckpointRecord]:
        records = []
        for folder in self._volume.names(self.name):
            if folder.startswith("step-"):
                content = self.read(f"{folder}/{MANIFEST_FILE}")
                with suppress(DamagedError):
                    records.append(decode_manifest(content, CheckpointRecord, RUN_FORMAT, folder))
        return newest_first(records)

    def _read(self, path: str) -> bytes:
        try:
            return b"".join(self._volume.chunks(path))
        except FileNotFoundError:
            return b""
