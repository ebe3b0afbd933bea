"""Child processes of our own: starting them, passing signals on, and waiting for them.

Each child has its own session, so a Ctrl-C reaches it once, through us, and a kill of our process
group does not cut its last save. A child whose parent vanishes is told to stop.
"""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from clanker import _CHECKOUT
from clanker.console.log import log
from clanker.errors import ClankerError

RENDEZVOUS_VARIABLE = "_CLANKER_RENDEZVOUS"  # where the ranks that we start find each other
_PARENT_VARIABLE = "_CLANKER_PARENT_PID"
POLL_SECONDS = 0.1
_FAILURE_GRACE_SECONDS = 120.0  # for the other ranks to finish a save, after one has failed
_KILL_SECONDS = 2.0
_LONGEST_GAP_SECONDS = 1.0
STOP_EXIT_CODES = (129, 130, 143)  # after SIGHUP, SIGINT and SIGTERM


class Overrun:
    """What happens how many seconds after a time box."""

    MOST = 120.0  # everything has ended, a parent process's upload included
    ABANDON = 40.0  # whatever has not ended is given up, and the last upload begins
    UPLOAD = 80.0  # that upload is given up
    EXIT = 85.0  # the session exits
    KILL = 90.0  # its parent kills it


class AwakeClock:
    """A clock that stands still while this process is stopped, or its machine is suspended.

    Its owner reads it several times a second, so a longer gap between readings is a pause.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wall, self._cpu = time.monotonic(), time.process_time()
        self._seconds = 0.0

    def __call__(self) -> float:
        with self._lock:
            wall, cpu = time.monotonic(), time.process_time()
            gap = wall - self._wall
            if gap > _LONGEST_GAP_SECONDS:  # a call that holds the interpreter lock is no pause
                gap = min(gap, cpu - self._cpu)
            self._wall, self._cpu = wall, cpu
            self._seconds += gap
            return self._seconds


def spawn(
    arguments: Sequence[str],
    *,
    module: str = "clanker",
    env: Mapping[str, str] | None = None,
    **popen_options: Any,
) -> subprocess.Popen[Any]:
    """Start `python -m module arguments` on this very code, whatever the current folder holds."""
    environment = {**os.environ, **(env or {}), _PARENT_VARIABLE: str(os.getpid())}
    if _CHECKOUT is not None:
        paths = [str(_CHECKOUT), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=environment, start_new_session=True, **popen_options)


def stop_with_parent() -> None:
    """In a child of `spawn`: raise SIGTERM here once the parent is gone."""
    parent = os.environ.pop(_PARENT_VARIABLE, None)
    if parent is None or os.name != "posix":
        return

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each SIGINT or SIGTERM, and of a SIGHUP not ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a dropped SSH connection
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {n: signal.signal(n, lambda number, _frame: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def exit_at_once(number: int) -> NoReturn:
    """Exit as that signal would. It is always safe, since all that we write survives a kill."""
    with suppress(OSError, ValueError):
        if sys.stderr.isatty():
            os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(128 + number)


def exit_code(child: subprocess.Popen[Any]) -> int:
    """As a shell reports it: 128 plus the number of the signal that killed the child."""
    return 128 - child.returncode if child.returncode < 0 else child.returncode


def supervise(
    children: Sequence[subprocess.Popen[Any]],
    deadline: float = math.inf,
    stall_seconds: float = math.inf,
    on_signal: Callable[[int], None] = lambda number: None,
) -> int:
    """Relay stop signals until every child has ended. Returns the first exit code that is not 0.

    A child cannot end itself while it is stopped (SIGSTOP). So one is killed that stays stopped for
    `stall_seconds` while we are awake, or whose peers have failed, or whose time box is long over.
    """

    def relay(number: int) -> None:
        on_signal(number)
        for child in children:
            child.send_signal(number)
            if _is_stopped(child):  # so that it can save
                child.send_signal(signal.SIGCONT)

    clock, in_box_at = AwakeClock(), 0.0
    failure, failed_at, ran_at = 0, math.inf, dict.fromkeys(children, 0.0)
    with on_stop_signals(relay):
        while True:
            now, alive = clock(), [child for child in children if child.poll() is None]
            codes = (exit_code(child) for child in children if child not in alive)
            failure = failure or next(filter(None, codes), 0)
            if not alive:
                return failure
            if failure and failed_at == math.inf:
                failed_at = now
                for child in alive:
                    child.terminate()
            in_box_at = now if time.time() < deadline else in_box_at
            is_late = now - in_box_at > Overrun.KILL or now - failed_at > _FAILURE_GRACE_SECONDS
            for child in alive:
                ran_at[child] = ran_at[child] if _is_stopped(child) else now
                timeout = 1.0 if failure or now - in_box_at > Overrun.ABANDON else stall_seconds
                if is_late or now - ran_at[child] > timeout:
                    child.kill()
                    log.error("Process %d has hung, and is killed.", child.pid)
                    failure = failure or ClankerError.exit_code
                    with suppress(subprocess.TimeoutExpired):  # a driver may not let it go
                        child.wait(_KILL_SECONDS)
                    children = [other for other in children if other is not child]
            time.sleep(POLL_SECONDS)


def _is_stopped(child: subprocess.Popen[Any]) -> bool:
    if hasattr(os, "waitid"):
        with suppress(ChildProcessError):  # it has just ended
            return os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
