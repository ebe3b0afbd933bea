"""Calls to the Hub that always end. They run in a child, which is killed if it makes no progress.

A kill is the only deadline that every transfer obeys: Xet ignores the client's timeouts. The child
is `worker.py`, which describes the lines that pass between the two.
"""

import json
import math
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from clanker.hub_client.client import announce_refused_token, announce_wait, timeout_seconds
from clanker.hub_client.failures import HubRefusedError, HubUnavailableError, RateLimitedError
from clanker.hub_client.retries import retrying
from clanker.system.processes import spawn

T = TypeVar("T")

_BARS_VARIABLE = "HF_HUB_DISABLE_PROGRESS_BARS"
_BLOCK_BYTES = 64e6  # Xet may report nothing until a whole block has moved
_SLOWEST_BYTES_PER_SECOND = 500e3
_START_SECONDS = 60.0
_POLL_SECONDS = 0.05


class HubProcess:
    """`module` is run with `arguments`, and must call `worker.serve`."""

    def __init__(
        self, module: str, arguments: Sequence[str] = (), *, show_bars: bool = False
    ) -> None:
        self._module, self._arguments = module, arguments
        unwanted = os.environ.get(_BARS_VARIABLE, "").lower() in ("1", "on", "true", "yes")
        self._show_bars = show_bars and sys.stderr.isatty() and not unwanted
        self.until: Callable[[], float] = lambda: math.inf  # another thread may move it
        self._child: subprocess.Popen[str] | None = None
        self._lines: queue.Queue[str] = queue.Queue()

    def retrying(self, action: Callable[[], T], what: str) -> T:
        return retrying(action, what, lambda: self.until())

    def call(self, target: str, method: str, *arguments: Any, size_bytes: float = 0) -> Any:
        """Call a method of one of the child's objects, which moves about `size_bytes`."""
        child = self._child or self._start()
        assert child.stdin is not None
        try:
            child.stdin.write(json.dumps([target, method, arguments]) + "\n")
            child.stdin.flush()
        except (OSError, ValueError):
            self.close()
            raise HubUnavailableError("the transfer process ended") from None
        block_seconds = min(size_bytes, _BLOCK_BYTES) / _SLOWEST_BYTES_PER_SECOND
        reply = self._reply(2 * timeout_seconds() + block_seconds)
        if "error" not in reply:
            return reply["result"]
        if reply["is_transient"]:
            raise HubUnavailableError(reply["error"])
        if reply["status"] == 401:
            self.close()  # this child has set the token aside, and the next tries it again
        raise HubRefusedError(reply["error"], reply["status"], reply["detail"])

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.wait()

    def _start(self) -> subprocess.Popen[str]:
        self._child = child = spawn(
            self._arguments,
            module=self._module,
            env={_BARS_VARIABLE: "0"},  # progress is read from them, shown or not
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._show_bars else subprocess.DEVNULL,
            text=True,
        )
        self._lines = queue.Queue()
        threading.Thread(target=_relay, args=(child.stdout, self._lines), daemon=True).start()
        self._reply(_START_SECONDS)
        return child

    def _reply(self, most_silent_seconds: float) -> dict[str, Any]:
        try:
            return self._await_reply(most_silent_seconds)
        except HubUnavailableError:
            self.close()
            raise

    def _await_reply(self, most_silent_seconds: float) -> dict[str, Any]:
        active_at = time.time()  # in the future, while a rate limit is waited out
        while (now := time.time()) < min(active_at + most_silent_seconds, self.until()):
            if active_at > self.until():
                raise RateLimitedError.for_wait(active_at - now)
            try:
                line = self._lines.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if not line:
                raise HubUnavailableError("the transfer process ended")
            message = json.loads(line)
            if "notice" not in message:
                return message
            active_at = max(active_at, time.time() + message.get("seconds", 0))
            if message["notice"] == "refused token":
                announce_refused_token()
            elif message["notice"] == "wait" and active_at <= self.until():
                announce_wait(message["seconds"])
        raise HubUnavailableError("the Hub did not answer in time")


def _relay(stream: IO[str], lines: "queue.Queue[str]") -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put("")
