"""How every session ends: the last save, then the last upload, and only then the messages."""

from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from clanker.console.log import log, printable
from clanker.console.suggestions import run_command
from clanker.errors import ClankerError
from clanker.hub_mirror.layout import ConflictError
from clanker.hub_mirror.options import MirrorOptions
from clanker.hub_mirror.uploader import Uploader
from clanker.recipe.flops import state_bytes
from clanker.run_control.health import given_up_message
from clanker.run_control.opening import OpenRun
from clanker.run_folder.beside_parent import beside_parent_in
from clanker.run_folder.checkpoint import Checkpoint
from clanker.run_folder.metrics import read_metrics
from clanker.run_folder.records import is_finished
from clanker.run_folder.run import METRICS_FILE, RunFolder
from clanker.system.processes import Overrun
from clanker.training.timebox import TimeBox

if TYPE_CHECKING:
    from clanker.training.saver import Saver

_REASONS = {
    "time": "The time box is over.",
    "signal": "Stopped by a signal.",
    "request": "Stopped as asked.",
}
_STALLED_SAVE_SECONDS = 300.0


class Ending:
    """Rank 0's. It starts the uploads, so that even a failed start-up leaves the mirror current."""

    def __init__(self, run: OpenRun, options: MirrorOptions, time_box: TimeBox) -> None:
        self._run, self._time_box = run, time_box
        self.uploader = _start_uploader(run, options)
        self.saver: Saver | None = None  # once there is a state to save

    @property
    def newest(self) -> Checkpoint | None:
        return self.saver.newest if self.saver else self._run.checkpoint

    def conclude(self, reason: str) -> int:
        """After the loop has stopped for `reason`. Returns the exit code, or raises the failure."""
        failure = self.saver.finish() if self.saver else None
        problem = self._upload(publish=failure is None)
        newest = self.newest
        if newest is not None and newest.record.has_given_up:
            failure = ClankerError(given_up_message(newest.record, newest.path))
        if failure is not None:
            self._report_mirror(problem)
            raise failure
        message = self._summary(reason)
        with suppress(OSError, ValueError):  # a program that calls the API may have no terminal
            print(printable(message), flush=True)
        log.info("%s", message, extra={"on_display": True})
        if isinstance(problem, ConflictError):
            self._run.folder.record_failure(problem)
            raise problem
        if problem is not None and not self._time_box.signal:
            raise problem
        self._report_mirror(problem)
        if self.saver:
            self.saver.prune()
        return 128 + self._time_box.signal if self._time_box.signal else 0

    def salvage(self) -> None:
        """After an error that the caller reports. A save is not awaited long: it may hang."""
        if self.saver:
            seconds = max(self._time_box.seconds_left(), Overrun.UPLOAD - Overrun.ABANDON) / 2
            self.saver.finish(min(seconds, _STALLED_SAVE_SECONDS))
        self._report_mirror(self._upload(publish=False))  # the weights may be what went wrong

    def close(self) -> None:
        if self.uploader:
            self.uploader.close()

    def _upload(self, *, publish: bool) -> ClankerError | None:
        if self.uploader is None or self.newest is None:
            return None
        return _finish_upload(self.uploader, self._run.folder, self._time_box, publish)

    def _report_mirror(self, problem: ClankerError | None) -> None:
        if problem is not None:
            log.warning("%s", problem)
        elif self.uploader is not None and self.newest is not None:
            log.info("%s", self.uploader.describe_lag())

    def _summary(self, reason: str) -> str:
        newest, budget = self.newest, self._run.budget_schedule.budget
        why = _REASONS.get(reason, "The session has stopped.")
        if newest is None:
            return f"{why} No step was taken."
        if is_finished(newest.record, budget):
            verb = "chat" if self._run.record.data.conversations else "sample"
            command = run_command(verb, self._run.folder.path)
            if self._run.recipe.drafter:
                command = f"{run_command('eval', self._run.folder.path)} --speed"
            answering = newest.record.counters.answer_steps
            apart = f", which leaves out the {answering} of answering" if answering else ""
            events = read_metrics(self._run.folder.path / METRICS_FILE, thin=True)
            compared = beside_parent_in(events, newest.step)
            return (f"{compared}\n" if compared else "") + (
                f"The run is finished, at step {newest.step} of a budget of {budget}"
                f"{apart if budget.unit == 'steps' else ''}. It is in "
                f"{newest.path}. Try `{command}`, or raise the budget to train on."
            )
        counters = newest.record.counters
        progress = newest.record.pace.refit(budget, counters).progress(counters)
        saved = (
            f"{why} Step {newest.step}, {progress:.1%} through the schedule for {budget}, is saved "
            f"in {newest.path}."
        )
        return f"{saved} Run the same command to go on." if reason in _REASONS else saved


def upload_for_dead_session(folder: RunFolder, time_box: TimeBox) -> bool:
    """The last upload of a session that could not make it. False if the mirror is still behind."""
    try:
        record = folder.record()
        if record is None or record.mirror is None or (newest := folder.newest_good()) is None:
            return True
        with (
            folder.lock(),
            closing(Uploader(folder, record.mirror, Path(record.data_dir))) as uploader,
        ):
            uploader.offer(newest)
            if problem := _finish_upload(uploader, folder, time_box, publish=False):
                raise problem
            log.info("%s", uploader.describe_lag())
    except (ClankerError, OSError) as error:
        log.warning("%s", error)
        return False
    return True


def _start_uploader(run: OpenRun, options: MirrorOptions) -> Uploader | None:
    if run.record.mirror is None:
        return None
    uploader = Uploader(
        run.folder,
        run.record.mirror,
        Path(run.record.data_dir),
        interval_seconds=0 if run.low_disk else 60 * options.mirror_minutes,
        size_bytes=state_bytes(run.recipe, run.record.data.vocab_size),
        data_bytes=sum(file.size_bytes for file in run.record.data.files.values()),
        superseded=run.superseded,
    )
    if run.checkpoint is not None and run.checkpoint.record.lineage == run.head:
        uploader.offer(run.checkpoint)
    return uploader


def _finish_upload(
    uploader: Uploader, folder: RunFolder, time_box: TimeBox, publish: bool
) -> ClankerError | None:
    """Returns what went wrong, with what to type."""
    saved_at, push = time_box.clock(), run_command("push", folder.path)
    if uploader.is_busy:
        log.info("Uploading the last checkpoint.")
    problem = uploader.finish(lambda: time_box.upload_deadline(saved_at), publish=publish)
    if problem is None or isinstance(problem, ConflictError):
        return problem
    return ClankerError(f"{problem} {uploader.describe_lag()} Send it with: {push}")
