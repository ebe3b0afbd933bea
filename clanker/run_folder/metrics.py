"""metrics.jsonl: a line for each step, validation and session.

A session first drops what lies past its checkpoint, so each step stands in the file once.
"""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from clanker.serialization.manifest import write_file
from clanker.serialization.tables import json_line

Event = dict[str, Any]


def parse_metrics(lines: Iterable[bytes]) -> list[Event]:
    """A torn or damaged line is left out."""
    events = []
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:
            continue
        if isinstance(event, dict) and "event" in event and isinstance(event.get("step"), int):
            events.append(event)
    return events


def read_metrics(path: Path, last_bytes: int | None = None) -> list[Event]:
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
            return parse_metrics(file)
    except FileNotFoundError:
        return []


def of_kind(events: Iterable[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def encode_event(event: Event) -> bytes:
    return json_line(event).encode() + b"\n"


class MetricsFile:
    """A full disk stops nothing here: lines wait in memory until they can be written."""

    def __init__(self, path: Path) -> None:
        self._path, self._unwritten = path, b""

    def rewind(self, step: int, *, drop_validation: bool = False) -> None:
        """Drop the events after `step`, and on request the validation at it."""
        self.flush()
        kept = [event for event in read_metrics(self._path) if event["step"] <= step]
        if drop_validation:
            kept = [e for e in kept if (e["event"], e["step"]) != ("validation", step)]
        write_file(self._path, b"".join(map(encode_event, kept)))
        self._unwritten = b""

    def add(self, kind: str, step: int, **values: Any) -> Event:
        event = {"event": kind, "step": step, "time": round(time.time(), 2), **values}
        self._unwritten += encode_event(event)
        self.flush()
        return event

    def flush(self) -> None:
        if self._unwritten:
            with suppress(OSError), self._path.open("ab", buffering=0) as file:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
