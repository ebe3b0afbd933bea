"""metrics.jsonl: a line for each step, validation and session.

A session first drops what lies past its checkpoint, so each step stands in the file once.
"""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from clanker.serialization.manifest import write_file
from clanker.serialization.tables import json_line

Event = dict[str, Any]

_THINNED_STEPS = 10_000
_LATEST_STEPS = 1000


def parse_metrics(lines: Iterable[bytes], *, thin: bool = False) -> list[Event]:
    """A torn or damaged line is left out. With `thin`, so are most steps of a very long run."""
    events = filter(None, map(_parse, lines))
    return _thinned(events) if thin else list(events)


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except ValueError:
        return None
    is_event = isinstance(event, dict) and "event" in event and isinstance(event.get("step"), int)
    return event if is_event else None


def _thinned(events: Iterable[Event]) -> list[Event]:
    """Evenly spaced steps, the latest ones, and those beside another event or another stage."""
    kept: list[Event] = []
    stride, most = 1, 2 * _THINNED_STEPS
    for event in events:
        kept.append(event)
        if len(kept) >= most:
            spaced = (kept[-1]["step"] - kept[0]["step"]) // _THINNED_STEPS
            stride = max(stride, 1 << spaced.bit_length() >> 1)
            older = zip(kept, kept[1:-_LATEST_STEPS], kept[2:], strict=False)
            thin = [three[1] for three in older if _is_kept(*three, stride)]
            kept = [kept[0], *thin, *kept[-_LATEST_STEPS:]]
            most = len(kept) + _THINNED_STEPS
    return kept


def _is_kept(before: Event, event: Event, after: Event, stride: int) -> bool:
    kinds = {(each["event"], each.get("stage")) for each in (before, event, after)}
    return event["event"] != "step" or len(kinds) > 1 or event["step"] % stride == 0


def read_metrics(path: Path, last_bytes: int | None = None, *, thin: bool = False) -> list[Event]:
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
            return parse_metrics(file, thin=thin)
    except FileNotFoundError:
        return []


def lines_up_to(path: Path, step: int, *, drop_validation: bool = False) -> Iterator[bytes]:
    """The whole lines of the events up to `step`, on request without the validation at it."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            event = _parse(line)
            if event is None or event["step"] > step:
                continue
            if not drop_validation or (event["event"], event["step"]) != ("validation", step):
                yield line.rstrip() + b"\n"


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
        lines = lines_up_to(self._path, step, drop_validation=drop_validation)
        write_file(self._path, b"".join(lines))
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
