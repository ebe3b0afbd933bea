"""Feeding TensorBoard and Weights & Biases. Neither can stop training, or keep a session alive.

Each client runs in a process of its own (`tracker_process.py`), killed if it is slow to end.
"""

import json
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from subprocess import PIPE

from clanker.console.log import log
from clanker.run_control.opening import OpenRun
from clanker.run_folder.metrics import Event
from clanker.serialization.tables import Table, to_table
from clanker.system.processes import spawn

CLOSING_SECONDS = 10.0
_BACKLOG = 10_000


class Trackers:
    def __init__(self, names: Sequence[str], run: OpenRun) -> None:
        opening = {
            "id": run.record.id,
            "name": run.record.name,
            "folder": str(run.folder.path.absolute()),
            "first_step": run.counters.step + 1,
            "recipe": to_table(run.recipe),
        }
        self._feeds = [_Feed(name, opening) for name in dict.fromkeys(names)]

    def add(self, event: Event) -> None:
        values = {k: v for k, v in event.items() if type(v) in (int, float) and k != "time"}
        if "loss" in values:  # a curve for each objective, so that a new stage is no spike
            values[f"loss/{event['objective']}"] = values.pop("loss")
        for feed in self._feeds:
            if feed.lines.qsize() < _BACKLOG:
                feed.lines.put(values)

    def close(self) -> None:
        feeds, self._feeds = self._feeds, []
        deadline = time.monotonic() + CLOSING_SECONDS
        for feed in feeds:
            feed.lines.put(None)
        for feed in feeds:
            feed.end_by(deadline)


class _Feed:
    def __init__(self, name: str, opening: Table) -> None:
        self.lines: queue.Queue[Table | None] = queue.Queue()
        self.lines.put(opening)
        self._name = name
        self._child = spawn(
            [name], module="clanker.monitoring.tracker_process", stdin=PIPE, stdout=PIPE
        )
        self._thread = threading.Thread(target=self._relay, name=name, daemon=True)
        self._thread.start()

    def end_by(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            log.warning(
                "--tracker %s did not end in time, so its chart may lack steps.", self._name
            )
        self._child.kill()
        self._child.wait()

    def _relay(self) -> None:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests is not None and replies is not None
        with suppress(BrokenPipeError), requests:
            while (table := self.lines.get()) is not None:
                requests.write(json.dumps(table).encode() + b"\n")
                requests.flush()
        with replies:
            if problem := replies.read().decode(errors="replace"):
                log.warning("--tracker %s is off (%s). Training goes on.", self._name, problem)
