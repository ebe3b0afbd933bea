"""A run's folder.

run.json        its identity            step-N/      a checkpoint, complete in itself
recipe.toml     what it learns          best-N/      the best weights by validation
metrics.jsonl   a line per event        finished-N/  final weights, kept past a raised budget
train.log       what sessions printed   failure.txt  why the last session failed, if it did
costs.jsonl     the time paid for       scores.jsonl what `eval --tasks` measured
"""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from clanker.console.log import log, redact
from clanker.errors import DamagedError, UsageError
from clanker.run_folder.checkpoint import RECIPE_FILE, Checkpoint, is_unfinished, remove_checkpoint
from clanker.run_folder.records import RUN_FORMAT, CheckpointRecord, RunRecord, is_finished
from clanker.serialization.manifest import read_manifest, write_file, write_manifest

RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
COSTS_FILE = "costs.jsonl"
SCORES_FILE = "scores.jsonl"
LOG_FILE = "train.log"
FAILURE_FILE = "failure.txt"
LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 2.0  # outlasts the moment for which `is_locked` holds it

_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def check_run_name(name: str) -> str:
    if not _RUN_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a run. Use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit."
        )
    return name


def shortened(name: str, length: int) -> str:
    """A name that is too long ends in its hash, so that two stay distinct."""
    if len(name) <= length:
        return name
    return f"{name[: length - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def run_name_from(path: Path) -> str:
    """A valid run name from any folder's name, so that a launcher can adopt the run."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", path.resolve().name).lstrip("._-")[:64] or "run"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def folder_for(self, step: int, kind: str = "step") -> Path:
        return self.path / f"{kind}-{step:08d}"

    def folders(self, kind: str = "step") -> list[Path]:
        """Every folder of that kind, damaged and partial ones included."""
        pattern = re.compile(rf"{kind}-\d{{8,}}(-\d+)?")
        return sorted(p for p in self.path.glob(f"{kind}-*") if pattern.fullmatch(p.name))

    def checkpoints(self, kind: str = "step") -> list[Checkpoint]:
        """Those with a sound manifest, newest first. Their other files are not checked."""
        found = []
        for path in self.folders(kind):
            try:
                found.append(Checkpoint.open(path))
            except DamagedError:
                continue
        return sorted(found, key=lambda checkpoint: -checkpoint.record.lineage.serial)

    def damaged_manifests(self) -> list[str]:
        """What is wrong with each checkpoint that `checkpoints` leaves out."""
        problems = []
        for path in self.folders():
            try:
                Checkpoint.open(path)
            except DamagedError as error:
                if not is_unfinished(path):
                    problems.append(str(error))
        return problems

    def newest_good(self, *, weights_only: bool = False) -> Checkpoint | None:
        """The newest checkpoint whose files verify. Each damaged one on the way is named."""
        for checkpoint in self.checkpoints():
            try:
                checkpoint.verify(weights_only=weights_only)
            except DamagedError as error:
                log.warning("%s That checkpoint is skipped.", error)
            else:
                return checkpoint
        return None

    def best_score(self) -> float:
        scores = (best.record.val_nelbo for best in self.checkpoints("best"))
        return min((score for score in scores if score is not None), default=math.inf)

    def keep_only_best(self, best: Checkpoint) -> None:
        for path in set(self.folders("best")) - {best.path}:
            remove_checkpoint(path)

    def finished_folder(self, record: CheckpointRecord) -> Path:
        """Where those final weights belong. Other weights of the same step are not replaced."""
        path = self.folder_for(record.counters.step, "finished")
        held = {checkpoint.path: checkpoint.record for checkpoint in self.checkpoints("finished")}
        if held.get(path, record).weights_sha256 != record.weights_sha256:
            return path.with_name(f"{path.name}-{record.lineage.serial}")
        return path

    def keep_finished(self, checkpoint: Checkpoint) -> Checkpoint:
        path = self.finished_folder(checkpoint.record)
        with suppress(DamagedError):
            (kept := Checkpoint.open(path)).verify()
            return kept
        return checkpoint.copy_weights(path)

    def keep_if_finished(self, path: Path) -> None:
        """Call this before a checkpoint's folder is removed or reused."""
        with suppress(DamagedError):
            checkpoint = Checkpoint.open(path)
            if is_finished(checkpoint.record):
                checkpoint.verify(weights_only=True)
                kept = self.keep_finished(checkpoint)
                log.info("The finished weights of step %d stay in %s.", kept.step, kept.path)

    def record_failure(self, error: Exception) -> None:
        """For `clanker status`."""
        with suppress(OSError):
            (self.path / FAILURE_FILE).write_text(redact(str(error)), encoding="utf-8")

    def compile_cache(self) -> Path:
        """Where compiled code is kept. The runs beside this one share it."""
        return self.path.absolute().parent / ".cache"

    def record(self) -> RunRecord | None:
        """None if no run was started here. A checkpoint stands in for a lost run.json."""
        try:
            return read_manifest(self.path / RUN_FILE, RunRecord, RUN_FORMAT)
        except DamagedError:
            checkpoints = self.checkpoints()
            if checkpoints:
                return checkpoints[0].record.run
            if (self.path / RUN_FILE).exists():
                raise
            return None

    def write_record(self, record: RunRecord) -> None:
        write_manifest(self.path / RUN_FILE, record, RUN_FORMAT)

    def establish(self, record: RunRecord, recipe: bytes) -> None:
        write_file(self.path / RECIPE_FILE, recipe)
        self.write_record(record)

    def remove_if_unused(self) -> None:
        """A refused command leaves no empty run behind."""
        with suppress(OSError):
            files, unused = list(self.path.iterdir()), (LOG_FILE, COSTS_FILE, LOCK_FILE)
            if all(file.name in unused for file in files) and not self.is_locked():
                for file in files:
                    file.unlink()
                self.path.rmdir()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Take the run's write lock. The system frees it however its holder dies."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE)
        try:
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            raise UsageError(
                f"Another process is working on {self.path}. Stop it first, or use another run."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        from filelock import FileLock, Timeout

        if not (self.path / LOCK_FILE).exists():
            return False
        try:
            with FileLock(self.path / LOCK_FILE, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a folder that we may only read
            return False
