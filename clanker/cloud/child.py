"""A `clanker` command as a container's child process.

Modal interrupts only the parent process, and does so by raising an exception in it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from clanker.cloud.services import CloudServices
from clanker.console.suggestions import ON_MODAL_VARIABLE
from clanker.hub_client.downloads import DOWNLOADS_VARIABLE
from clanker.hub_client.egress import EGRESS_VARIABLE, uploaded_bytes
from clanker.system.disk import FREE_SPACE_VARIABLE
from clanker.system.processes import exit_code, spawn

_ERROR_PREFIX = "Error: "
_KEPT_LINES = 30
_DRAIN_SECONDS = 2.0


class Child:
    """Its messages are passed on to the user. With `capture`, its output is kept."""

    def __init__(
        self,
        arguments: Sequence[str],
        services: CloudServices,
        env: Mapping[str, str] | None = None,
        *,
        capture: bool = False,
    ) -> None:
        self._services, self._last_lines = services, deque[str](maxlen=_KEPT_LINES)
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._egress, self._output = (Path(self._scratch.name, name) for name in ("egress", "out"))
        environment = {
            FREE_SPACE_VARIABLE: "inf",  # a volume reports placeholders
            DOWNLOADS_VARIABLE: str(Path(self._scratch.name, "downloads")),
            EGRESS_VARIABLE: str(self._egress),
            ON_MODAL_VARIABLE: "1",
            **(env or {}),
        }
        with self._output.open("wb") as output:
            streams = (output, subprocess.PIPE) if capture else (subprocess.PIPE, subprocess.STDOUT)
            self._process = spawn(arguments, env=environment, stdout=streams[0], stderr=streams[1])
        self._relay = threading.Thread(target=self._pass_messages_on, daemon=True)
        self._relay.start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def exit_code(self) -> int:
        return exit_code(self._process)

    @property
    def egress_bytes(self) -> int:
        return uploaded_bytes(self._egress)

    @property
    def output(self) -> str:
        return self._output.read_bytes().decode()

    @property
    def last_error(self) -> str:
        """The error that the command explained, or else how it ended and its last line."""
        lines = list(self._last_lines)
        starts = [number for number, line in enumerate(lines) if line.startswith(_ERROR_PREFIX)]
        if starts and self.exit_code < 128:
            return "".join(lines[starts[-1] :]).removeprefix(_ERROR_PREFIX).strip()
        ending = f"exit code {self.exit_code}"
        with suppress(ValueError):
            ending = signal.Signals(self.exit_code - 128).name
        last_line = next((line.strip() for line in reversed(lines) if line.strip()), "nothing")
        return f"The process ended with {ending}. It last printed: {last_line}"

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def wait(self, seconds: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        """Its descendants too: they have sessions of their own, and would go on to save."""
        if self.is_running:
            for pid in _with_descendants(self._process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.wait()
        self._relay.join(_DRAIN_SECONDS)

    def _pass_messages_on(self) -> None:
        messages = self._process.stderr or self._process.stdout
        assert messages is not None
        with messages:
            for content in messages:
                line = self._services.with_volume_names(content.decode(errors="replace"))
                self._last_lines.append(line)
                with suppress(OSError):  # the child must never wait for a full pipe
                    print(line, end="", file=sys.stderr, flush=True)


def _with_descendants(pid: int) -> list[int]:
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            after_name = path.read_bytes().rpartition(b")")[2].split()
            parents[int(path.parent.name)] = int(after_name[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family
