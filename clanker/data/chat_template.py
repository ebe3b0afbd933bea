"""Running a chat template, in the child process of `chat_sandbox.py`."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from clanker.data.chat_format import ChatFormat
from clanker.errors import UsageError


class RunawayTemplateError(UsageError):
    """The template is at fault and not one conversation, so --skip-bad does not apply."""


def render_template(chat: ChatFormat, variables: Mapping[str, Any]) -> str:
    tokens = {"eos_token": chat.eos_token, "bos_token": chat.bos_token, **chat.other_tokens}
    named = {name: token for name, token in tokens.items() if token}
    request = [chat.template, chat.date, {**named, **(chat.arguments or {}), **variables}]
    try:
        line = json.dumps(request).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"A tool or a call must hold only JSON values: {error}.") from None
    outcome, text = _sandbox(os.getpid()).ask(line)
    if outcome == "text":
        return text
    if outcome == "refused":
        raise UsageError(f"The chat template refuses these messages: {text.rstrip('.')}.")
    faults = {
        "invalid": f"is not valid Jinja: {text}",
        "time": "was stopped, since it does not end in the time that a conversation is given",
        "memory": "was stopped, since it takes far more memory than its messages",
    }
    raise RunawayTemplateError(f"The chat template {faults[outcome]}.")


class _Sandbox:
    """Started at the first request, and again after one that ended it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._close)

    def ask(self, line: bytes) -> tuple[str, str]:
        with self._lock:
            try:
                return self._exchange(line)
            except BaseException:  # its reply would go to the next request
                self._close()
                raise

    def _exchange(self, line: bytes) -> tuple[str, str]:
        if self._child is None or self._child.poll() is not None:
            self._close()
            self._child = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("chat_sandbox.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # a session that is told to end may still need it
            )
        child = self._child
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(line)
            child.stdin.flush()
        if (reply := child.stdout.readline()).endswith(b"\n"):
            return tuple(json.loads(reply))
        return "time" if child.wait() == -signal.SIGPROF else "memory", ""

    def _close(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()


@cache
def _sandbox(pid: int) -> _Sandbox:
    """One for each process, since a fork must not share its parent's pipes."""
    return _Sandbox()
