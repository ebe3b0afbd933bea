"""Checkpoints written in the background, from one copy of the state in host memory."""

import dataclasses
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError

from clanker.console.log import format_bytes, log
from clanker.data.chat_format import CHAT_FILE
from clanker.data.folder import TOKENIZER_FILE
from clanker.errors import ClankerError
from clanker.hub_mirror.uploader import Uploader
from clanker.recipe.files import encode_recipe
from clanker.recipe.flops import state_bytes
from clanker.run_control.opening import OpenRun
from clanker.run_folder.checkpoint import (
    RECIPE_FILE,
    Checkpoint,
    begin_checkpoint,
    remove_checkpoint,
)
from clanker.run_folder.receiving import INCOMING_FOLDER
from clanker.run_folder.records import CheckpointRecord
from clanker.run_folder.retention import Pruner
from clanker.serialization.manifest import record_file
from clanker.system.disk import is_disk_full
from clanker.training.engines.base import Engine, Snapshot

_ASSUMED_BYTES_PER_SECOND = 50e6  # until a save has been timed


class Saver:
    def __init__(
        self, run: OpenRun, engine: Engine, tokenizer: bytes, uploader: Uploader | None
    ) -> None:
        self._run, self._engine, self._uploader = run, engine, uploader
        self._small_files = {TOKENIZER_FILE: tokenizer, RECIPE_FILE: encode_recipe(run.recipe)}
        if (chat := run.record.data.chat) is not None:
            self._small_files[CHAT_FILE] = chat.to_bytes()
        self._size_bytes = state_bytes(run.recipe, run.record.data.vocab_size)
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._jobs: list[Future[None]] = []
        self._pruner = Pruner(run.folder, {run.checkpoint.record.id} if run.checkpoint else set())
        self._frees_first = run.low_disk and uploader is not None
        self.newest = run.checkpoint
        self.seconds = self._size_bytes / _ASSUMED_BYTES_PER_SECOND

    @property
    def is_writing(self) -> bool:
        return not all(job.done() for job in self._jobs)

    @property
    def is_ready(self) -> bool:
        """On a small disk, a checkpoint reaches the mirror before the next one displaces it."""
        uploading = self._run.low_disk and self._uploader is not None and self._uploader.is_busy
        return not self.is_writing and not uploading

    @property
    def has_failed(self) -> bool:
        return self._failure() is not None

    def save(self, record: CheckpointRecord) -> None:
        """Returns once the state is copied. The record's files and hash are filled in later."""
        self.wait()
        began = time.monotonic()
        self._submit(self._write, record, self._engine.snapshot(), began)

    def note_validation(self, step: int, nelbo: float) -> None:
        self._submit(self._keep_if_best, step, nelbo)

    def wait(self) -> None:
        """Raises what went wrong in the background."""
        for job in self._jobs:
            job.result()
        self._jobs.clear()

    def finish(self, seconds: float | None = None) -> BaseException | None:
        """Take no more work, and wait for what has begun. Returns what went wrong."""
        self._pool.shutdown(wait=False)
        wait(self._jobs, seconds)
        return self._failure()

    def close(self) -> None:
        self._pool.shutdown()

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Make a verified checkpoint the newest."""
        self.newest = checkpoint
        self._pruner.verified.add(checkpoint.record.id)
        if self._uploader:
            self._uploader.offer(checkpoint)
        self.prune()

    def prune(self) -> None:
        pinned = self._uploader.pinned() if self._uploader else ()
        in_mirror = self._uploader.mirrored if self._uploader and self._run.low_disk else ()
        self._pruner.prune(pinned, in_mirror)

    def _failure(self) -> BaseException | None:
        return next(filter(None, (job.exception() for job in self._jobs if job.done())), None)

    def _submit(self, job: Callable[..., None], *arguments: Any) -> None:
        self._jobs.append(self._pool.submit(job, *arguments))

    def _write(self, record: CheckpointRecord, snapshot: Snapshot, began: float) -> None:
        step = record.counters.step
        if name := snapshot.first_not_finite():
            raise ClankerError(f"At step {step}, {name} is not finite, so it was not saved.")
        if self._frees_first:
            self._free_space()
        while True:
            try:
                self.adopt(self._write_files(record, snapshot))
                break
            except (OSError, SafetensorError) as error:
                if not is_disk_full(error):
                    problem = f"Step {step} could not be saved: {error}. Check the disk."
                    raise ClankerError(problem) from None
                if not self._free_space():
                    raise ClankerError(self._full_disk_message(step)) from None
                log.warning("The disk is full, so an older checkpoint now goes before each save.")
                self._frees_first = True
        self.seconds = time.monotonic() - began

    def _write_files(self, record: CheckpointRecord, snapshot: Snapshot) -> Checkpoint:
        path = self._run.folder.folder_for(record.counters.step)
        self._run.folder.keep_if_finished(path)
        try:
            begin_checkpoint(path)
            for name, content in self._small_files.items():
                (path / name).write_bytes(content)
            names = [*self._small_files, *snapshot.write(path)]
            with ThreadPoolExecutor(4) as pool:
                digest = pool.submit(snapshot.weights_sha256)
                records = pool.map(record_file, [path / name for name in names])
                files = dict(zip(names, records, strict=True))
            record = dataclasses.replace(record, files=files, weights_sha256=digest.result())
            return Checkpoint.commit(path, record)
        except (OSError, SafetensorError):
            remove_checkpoint(path)
            raise

    def _free_space(self) -> bool:
        """Keep only the newest checkpoint, and the pre-decay one unless the mirror has it."""
        folder, uploader = self._run.folder, self._uploader
        before = set(folder.path.iterdir())
        shutil.rmtree(folder.path / INCOMING_FOLDER, ignore_errors=True)
        pinned, mirrored = (uploader.pinned(), uploader.mirrored) if uploader else (set(), set())
        with suppress(OSError):
            self._pruner.prune(pinned, mirrored, kept=1)
        return bool(before - set(folder.path.iterdir()))

    def _full_disk_message(self, step: int) -> str:
        where = f"step {self.newest.step}" if self.newest else "the start"
        return (
            f"Step {step} could not be saved: the disk is full. Free "
            f"{format_bytes(2 * self._size_bytes)} or more at {self._run.folder.path}, and "
            f"run the same command to go on from {where}."
        )

    def _keep_if_best(self, step: int, nelbo: float) -> None:
        folder = self._run.folder
        if self.newest and self.newest.step == step and nelbo < folder.best_score():
            path = folder.folder_for(step, "best")
            try:
                folder.keep_only_best(self.newest.copy_weights(path, nelbo))
            except OSError as error:
                remove_checkpoint(path)
                log.warning("The best weights could not be kept: %s.", error.strerror)
