"""Uploads in the background: of the newest checkpoint only, and training never waits for one."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from clanker.console.log import log
from clanker.console.suggestions import run_command
from clanker.errors import ClankerError
from clanker.hub_mirror import writing
from clanker.hub_mirror.connection import Connection
from clanker.hub_mirror.layout import ConflictError
from clanker.recipe.files import read_recipe
from clanker.run_folder.checkpoint import RECIPE_FILE, Checkpoint
from clanker.run_folder.records import MirrorTarget
from clanker.run_folder.run import RunFolder
from clanker.system.disk import move_scratch_if_full

T = TypeVar("T")

_ASSUMED_BYTES_PER_SECOND = 20e6  # until an upload has been timed
_ROUND_TRIPS_SECONDS = 5.0
_RETRY_SECONDS = 60.0


class Uploader:
    def __init__(
        self,
        folder: RunFolder,
        target: MirrorTarget,
        data_dir: Path,
        *,
        interval_seconds: float = 0.0,
        size_bytes: float = 0.0,
        data_bytes: float = 0.0,
        superseded: frozenset[str] = frozenset(),
        show_bars: bool = False,
    ) -> None:
        self._folder, self._target, self._superseded = folder, target, superseded
        self._data_dir = data_dir if target.data else None  # until it is uploaded
        self._interval_seconds = interval_seconds
        self._size_bytes, self._data_bytes = size_bytes, data_bytes
        self._measured_seconds: float | None = None
        self._lacks_pre_decay = False
        self._connection = Connection(target.repo, show_bars=show_bars)
        self._changed = threading.Condition()
        self._newest: Checkpoint | None = None
        self._sending: list[Checkpoint] = []
        self._due_at, self._closed, self._failing = 0.0, False, False
        self._mirrored_step: int | None = None
        self._weights_sent: list[Checkpoint] = []
        self.mirrored: set[str] = set()
        self.conflict: ConflictError | None = None  # once set, nothing more is sent
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def offer(self, checkpoint: Checkpoint) -> None:
        with self._changed:
            self._newest = checkpoint
            self._lacks_pre_decay |= checkpoint.record.pre_decay
            self._changed.notify()

    def pinned(self) -> set[str]:
        """The ids of the checkpoints being uploaded, which must not be pruned."""
        with self._changed:
            return {checkpoint.record.id for checkpoint in self._sending}

    @property
    def is_busy(self) -> bool:
        return self._is_behind() and not self._failing

    def reserve_seconds(self, most_unmeasured: float = math.inf) -> float:
        """Time for the last upload. Until a rate is measured, it is `most_unmeasured` at most."""
        copies = 1.5 + self._lacks_pre_decay + (self._target.store == "bucket") / 2  # its weights
        copies += 0.5 if self._weights_sent else 0  # new best weights
        if self._measured_seconds is not None:
            return copies * self._measured_seconds + _ROUND_TRIPS_SECONDS
        size_bytes = copies * self._size_bytes + self._data_bytes * (self._data_dir is not None)
        return min(size_bytes / _ASSUMED_BYTES_PER_SECOND + _ROUND_TRIPS_SECONDS, most_unmeasured)

    def steps_behind(self) -> int:
        return (self._newest.step if self._newest else 0) - (self._mirrored_step or 0)

    def describe_lag(self) -> str:
        repo = self._target.repo
        if not self._is_behind():
            return f"The mirror {repo} is up to date."
        if self._mirrored_step is None:
            return f"The mirror {repo} is up to {self.steps_behind()} steps behind."
        return f"The mirror {repo} is {self.steps_behind()} steps behind."

    def finish(
        self, until: Callable[[], float] = lambda: math.inf, *, publish: bool = True
    ) -> ClankerError | None:
        """Send the newest checkpoint and the weights. Returns why the checkpoint did not go."""
        with self._changed:
            self._closed = True
            current = self._newest in self._sending or self._data_dir is not None
            self._changed.notify()
        self._connection.until = until if current else lambda: 0.0  # an older one is given up
        self._thread.join()
        self._connection.until = until
        if self.conflict is not None or (newest := self._newest) is None:
            return self.conflict
        try:
            if self._is_behind():
                self._send(self._wanted())
        except ClankerError as error:
            return error
        try:
            self._send_weights(newest)
            if publish and _is_fit_to_publish(newest):
                self._try("Publishing the weights", writing.publish, newest)
        except ClankerError as error:  # the run is safe, and freeing space may be the cure
            push = run_command("push", self._folder.path)
            log.warning("The weights are not published; `%s` tries again. %s", push, error)
        with suppress(OSError):
            writing.free_space(self._connection, self._target)
        return None

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._connection.until = lambda: 0.0
        self._thread.join()
        self._connection.close()

    def _is_behind(self) -> bool:
        return self._newest is not None and self._newest.record.id not in self.mirrored

    def _wanted(self) -> list[Checkpoint]:
        """The newest, and after it the pre-decay checkpoint if the mirror lacks that."""
        assert self._newest is not None
        pre_decay = [c for c in self._folder.checkpoints() if c.record.pre_decay][:1]
        return [self._newest, *(c for c in pre_decay if c.step < self._newest.step)]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._sending = []
                while not self._closed and not (self._is_behind() and time.time() >= self._due_at):
                    self._changed.wait(1.0)
                if self._closed:
                    return
                self._sending = self._wanted()
            began = time.time()
            try:
                self._send(self._sending)
                self._due_at, self._failing = began + self._interval_seconds, False
                if not self._closed and self._weights() != self._weights_sent:
                    self._send_weights(self._sending[0])
                if not self._closed:
                    writing.free_space(self._connection, self._target)
            except ConflictError as error:
                self.conflict, self._failing = error, True
                return
            except (ClankerError, OSError) as error:
                pause = min(max(self._interval_seconds, 1.0), _RETRY_SECONDS)
                self._due_at, self._failing = time.time() + pause, True
                if not self._closed:
                    log.warning("%s Training goes on. %s", error, self.describe_lag())

    def _send(self, checkpoints: list[Checkpoint]) -> None:
        newest, *earlier = checkpoints
        if self._data_dir is not None:  # first, since a checkpoint is of no use without it
            self._try("Uploading the data", writing.upload_data, self._data_dir)
            self._data_dir = None
        held = self.mirrored
        for checkpoint in [*(c for c in earlier if c.record.id not in held), newest]:
            began, what = time.monotonic(), f"Uploading step {checkpoint.step}"
            held, sent = self._try(what, writing.upload, checkpoint, self._superseded)
            if sent:
                self._measured_seconds = time.monotonic() - began
            self._lacks_pre_decay &= not checkpoint.record.pre_decay
        self.mirrored, self._mirrored_step = held, newest.step

    def _weights(self) -> list[Checkpoint]:
        return self._folder.checkpoints("finished") + self._folder.checkpoints("best")

    def _send_weights(self, newest: Checkpoint) -> None:
        weights = self._weights()
        self._try("Uploading the kept weights", writing.keep_weights, weights, newest)
        self._weights_sent = weights

    def _try(self, what: str, job: Callable[..., T], *arguments: object) -> T:
        connection = self._connection
        if move_scratch_if_full():
            connection.close()  # the next transfer process starts with the new place
        try:
            return connection.retrying(lambda: job(connection, self._target, *arguments), what)
        except OSError as error:
            raise ClankerError(f"{what} failed: {error}.") from None


def _is_fit_to_publish(checkpoint: Checkpoint) -> bool:
    record = checkpoint.record
    if record.is_suspect or record.has_given_up or checkpoint.step == 0:
        return False
    return not read_recipe(checkpoint.path / RECIPE_FILE).is_interim(record.objective)
