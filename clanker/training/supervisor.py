"""The thread that holds a session to its deadline, whatever the main thread is stuck in.

A wait inside a collective or on a device cannot be interrupted. So when a phase takes far too long,
or the time box is long over, this thread ends the session in the usual order and exits the process.
It counts only the time that the process was awake, so a pause is not taken for a stall.
"""

import math
import os
import threading
from collections.abc import Callable
from typing import NoReturn

from clanker.console.log import format_duration, log
from clanker.errors import ClankerError, OutOfTimeError
from clanker.run_folder.run import RunFolder
from clanker.system.processes import POLL_SECONDS, AwakeClock, Overrun
from clanker.training.timebox import TimeBox

START_UP = "Start-up"


class Supervisor:
    def __init__(self, time_box: TimeBox) -> None:
        self.time_box, self.clock = time_box, AwakeClock()
        self.folder: RunFolder | None = None  # where a failure is recorded
        self.end_session: Callable[[], None] = lambda: None  # the last save and upload
        self._phase = (START_UP, 0.0, math.inf)  # its name, its start and its limit
        self._ending = threading.Lock()  # held by whichever thread ends the session
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="supervisor", daemon=True)
        self._thread.start()

    def expect(self, phase: str, seconds: float) -> None:
        """The session ends unless another phase begins within `seconds`."""
        self._phase = (phase, self.clock(), seconds)

    def begin_ending(self) -> None:
        """The main thread ends the session. If this one has begun to, the call never returns."""
        self._ending.acquire()

    def close(self) -> None:
        """Waits for the thread, since one that frees tensors as Python exits aborts the process."""
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        in_box_at = 0.0
        while not self._closed.wait(POLL_SECONDS):
            now = self.clock()
            if self.time_box.seconds_left() > 0:
                in_box_at = now
            if now - in_box_at > Overrun.EXIT:
                late = ClankerError("The last save and upload did not finish within --hours.")
                threading.Thread(target=self._exit, args=(late,), daemon=True).start()
                self._closed.wait(1.0)  # the disk may be what hangs, so the message may too
                os._exit(late.exit_code)
            error = self._diagnose(now, overrun=now - in_box_at)
            if error is not None and self._ending.acquire(blocking=False):
                threading.Thread(target=self._abandon, args=(error,), daemon=True).start()

    def _diagnose(self, now: float, overrun: float) -> ClankerError | None:
        phase, began, limit = self._phase
        advice = "Run the same command to go on from the last checkpoint."
        if now - began > limit:
            return ClankerError(
                f"{phase} has stalled: it has not ended in {format_duration(limit)}. A rank or a "
                f"GPU may have hung. {advice} If it is only slow, raise --stall-minutes."
            )
        if overrun <= Overrun.ABANDON:
            return None
        if phase == START_UP:
            return OutOfTimeError("The time box ended in start-up. Run the same command to go on.")
        return ClankerError(f"{phase} has stalled past the end of the time box. {advice}")

    def _abandon(self, error: ClankerError) -> NoReturn:
        try:
            self.end_session()
        finally:
            self._exit(error)

    def _exit(self, error: ClankerError) -> NoReturn:
        if error.exit_code and self.folder is not None:
            self.folder.record_failure(error)
        (log.error if error.exit_code else log.info)("%s", error)
        os._exit(error.exit_code)
