"""Calls to the Hub that always end: each has a deadline, by which its process is killed."""

import json
import math
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from clanker.errors import UsageError
from clanker.hub import HubUnavailableError, retrying, timeout_seconds
from clanker.processes import spawn

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 500e3
_START_SECONDS = 60.0
_POLL_SECONDS = 0.05


class HubRefusedError(UsageError):
    """The Hub said no, and would again."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    def __init__(self, repo: str, *, show_bars: bool = False) -> None:
        self.repo, self._show_bars = repo, show_bars and sys.stderr.isatty()
        self.until: Callable[[], float] = lambda: math.inf
        self._child: subprocess.Popen[str] | None = None
        self._replies: queue.Queue[str] = queue.Queue()

    def retrying(self, action: Callable[[], T], what: str) -> T:
        return retrying(action, what, lambda: self.until())

    def call(self, store: str, method: str, *arguments: Any, size_bytes: int = 0) -> Any:
        child = self._child or self._start()
        assert child.stdin is not None
        try:
            child.stdin.write(json.dumps([store, method, arguments]) + "\n")
            child.stdin.flush()
        except (OSError, ValueError):
            self.close()
            raise HubUnavailableError("the transfer process ended") from None
        reply = self._reply(2 * timeout_seconds() + size_bytes / _SLOWEST_BYTES_PER_SECOND)
        if "error" not in reply:
            return reply["result"]
        if reply["may_pass"]:
            raise HubUnavailableError(reply["error"])
        raise HubRefusedError(self._explain(reply, store), reply["status"])

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.wait()

    def _start(self) -> subprocess.Popen[str]:
        self._child = child = spawn(
            [self.repo],
            module="clanker.mirror.transfers",
            env={} if self._show_bars else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._show_bars else subprocess.DEVNULL,
            text=True,
        )
        self._replies = queue.Queue()
        threading.Thread(target=_relay, args=(child.stdout, self._replies), daemon=True).start()
        self._reply(_START_SECONDS)
        return child

    def _reply(self, seconds: float) -> dict[str, Any]:
        began, problem = time.time(), "the Hub did not answer in time"
        while time.time() < min(began + seconds, self.until()):
            try:
                line = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if line:
                return json.loads(line)
            problem = "the transfer process ended"
            break
        self.close()
        raise HubUnavailableError(problem)

    def _explain(self, reply: dict[str, Any], store: str) -> str:
        status, detail = reply["status"], reply["detail"].lower()
        if status in (403, 413) and ("storage" in detail or "quota" in detail):
            advice = "Free some space on the Hub."
            if store == "repo":
                advice = "Free some, or keep the state where only what it holds now counts: "
                advice += "--hf-store bucket."
            return f"The Hub's storage quota for {self.repo} is full. {advice}"
        if status in (401, 403):
            return (
                f"The Hub answered {status} for {self.repo}: the access token is missing, or may "
                "not read and write there. Set HF_TOKEN to a write token, or run `hf auth login`."
            )
        if status == 404:
            return f"The Hub has no {store} {self.repo}, or lacks a file of it."
        return f"The transfer with {self.repo} failed: {reply['error']}."


def _relay(lines: IO[str], replies: "queue.Queue[str]") -> None:
    with lines:
        for line in lines:
            replies.put(line)
    replies.put("")
