"""Sessions in child processes: one after another with --chain, and followed by --on-exit.

No crash of a session can end the chain.
"""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from clanker.console.log import log, log_to_file
from clanker.console.streams import output_is_lost
from clanker.data.folder import META_FILE
from clanker.errors import ClankerError, UsageError
from clanker.launch.launcher import launch_in_child, run_folder
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.run_control.reader import read_status
from clanker.run_control.spending import affordable_deadline
from clanker.run_control.stop_rules import DIVERGED, Streak, count_saves, reason_to_stop
from clanker.run_folder.run import LOG_FILE, RunFolder
from clanker.system.processes import STOP_EXIT_CODES, exit_at_once, on_stop_signals
from clanker.training.ending import upload_for_dead_session
from clanker.training.timebox import TimeBox

_PAUSE_SECONDS = 2.0
_ATTENDED_SECONDS = 120.0  # a refusal this soon is still read by whoever typed the command


class Chain:
    def __init__(self, options: LaunchOptions, machine: MachineOptions, started: float) -> None:
        self._options, self._machine, self._started = options, machine, started
        self._folder = run_folder(options, machine)
        self._time_box = TimeBox(options.train.session.ends_at(started))
        self._signals: list[int] = []

    def run(self) -> int:
        """Returns the exit code."""
        with on_stop_signals(self._note_signal), ExitStack() as stack:
            code = self._run_sessions()
            with suppress(OSError):  # a refused run has no folder
                stack.enter_context(log_to_file(self._folder.path / LOG_FILE))
            command, reason = self._machine.on_exit, self._reason_to_stay_on(code)
            if command and reason:
                log.warning("--on-exit is not run: %s. This machine is still billing.", reason)
            elif command and _run_on_exit(command, self._folder, code):
                return code or ClankerError.exit_code
            return code

    def _note_signal(self, number: int) -> None:
        self._signals.append(number)
        if number == signal.SIGINT and self._signals.count(number) > 1:
            exit_at_once(number)

    def _run_sessions(self) -> int:
        streak = Streak(count_saves(self._folder), prepared_bytes=self._prepared_bytes())
        while True:
            code = self._run_session()
            if not self._machine.chain or code in (UsageError.exit_code, *STOP_EXIT_CODES):
                return code
            if self._signals:
                return code or 128 + self._signals[0]
            if self._is_over(code):
                return code
            streak = streak.after_session(self._folder, self._prepared_bytes())
            if streak.reason_to_give_up:
                place = self._folder.path / LOG_FILE
                log.error("The chain stops: %s. See %s.", streak.reason_to_give_up, place)
                return ClankerError.exit_code
            log.info("The session ended with exit code %d. Starting the next.", code)
            time.sleep(_PAUSE_SECONDS * streak.failures)
            if self._signals:
                return 128 + self._signals[0]
            self._time_box = TimeBox(self._options.train.session.ends_at(time.time()))

    def _run_session(self) -> int:
        machine = replace(self._machine, chain=None, on_exit=None)
        deadline = self._time_box.deadline
        return launch_in_child(self._options, machine, deadline, self._signals.append)

    def _is_over(self, code: int) -> bool:
        """Whether another session would have nothing to do."""
        session, run = self._options.train.session, self._folder.record()
        reason = reason_to_stop(self._folder, session.stop_at_step)
        # A failed ending is tried again, since this machine bills on until its upload is made.
        if reason and (code == 0 or reason == DIVERGED):
            return True
        try:
            now, limit = time.time(), run.max_dollars if run else None
            affordable_deadline(self._folder, limit, session, now, session.ends_at(now))
        except UsageError as error:
            log.info("%s", error)
            return True
        return False

    def _reason_to_stay_on(self, code: int) -> str | None:
        """Why the machine must not be stopped. It first makes the upload that a crash left out."""
        if signal.SIGINT in self._signals:
            return "the session was stopped from the keyboard"
        if code == UsageError.exit_code and time.time() - self._started < _ATTENDED_SECONDS:
            return "the command was refused"
        ended_by_itself = code in (UsageError.exit_code, *STOP_EXIT_CODES)
        if code == 0 or (ended_by_itself and not self._machine.on_exit):
            return None
        for number in self._signals[:1]:
            self._time_box.note_signal(number)
        if upload_for_dead_session(self._folder, self._time_box):
            return None
        return "the last upload failed, so this disk holds the only copy"

    def _prepared_bytes(self) -> int:
        """The size of the data folders that are still being made."""
        total = 0
        for path in self._machine.data_root.glob("*/*"):
            with suppress(OSError):  # another run's prep may be moving it
                if path.is_file() and not path.with_name(META_FILE).exists():
                    total += path.stat().st_size
        return total


def _run_on_exit(command: str, folder: RunFolder, exit_code: int) -> int:
    """Returns the command's exit code. The outcome goes in variables, never into its text."""
    outcome, step = "paused" if exit_code in (0, *STOP_EXIT_CODES) else "failed", 0
    with suppress(UsageError):  # there may be no run yet
        status = read_status(folder)
        step = status.step
        if status.state == "finished" and outcome != "failed":
            outcome = "finished"
    variables = {
        "CLANKER_OUTCOME": outcome,
        "CLANKER_EXIT_CODE": str(exit_code),
        "CLANKER_RUN_DIR": str(folder.path.absolute()),
        "CLANKER_SAVED_STEP": str(step),
        "CLANKER_ON_EXIT": "",
    }
    log.info("Running --on-exit (%s).", outcome)  # its text may hold a key
    output = subprocess.DEVNULL if output_is_lost() else None  # or its first line would end it
    code = subprocess.call(
        command,
        shell=True,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    if code:
        log.error("--on-exit ended with exit code %d. This machine may still be billing.", code)
    return code
