"""costs.jsonl: the time that each session has been paid for. Nothing is ever taken out of it.

A session appends its running total as it goes, so a kill loses only seconds. The lines are `cost`
events, and reach the mirror with the metrics.
"""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from clanker.run_folder.metrics import Event, encode_event, of_kind, read_metrics
from clanker.run_folder.run import COSTS_FILE, METRICS_FILE, SCORES_FILE, RunFolder

_LONGEST_INTERVAL_SECONDS = 30.0
_ROUNDING = 0.01  # of the times in the metrics


@contextmanager
def charging(folder: RunFolder, started: float, dollars_per_hour: float | None) -> Iterator[None]:
    """Charge the time since `started` to the run, until the block ends."""
    if not dollars_per_hour:
        yield
        return
    done = threading.Event()

    def write() -> None:
        event = {"event": "cost", "step": 0, "time": time.time(), "started": started}
        with suppress(OSError), (folder.path / COSTS_FILE).open("ab") as file:
            file.write(encode_event({**event, "dollars_per_hour": dollars_per_hour}))

    def keep_writing() -> None:
        while not done.wait(min(1 + (time.time() - started) / 100, _LONGEST_INTERVAL_SECONDS)):
            write()

    write()
    thread = threading.Thread(target=keep_writing, name="costs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        write()


def read_events(folder: RunFolder, *, thin: bool = False) -> list[Event]:
    """One `cost` event for each session, wherever it ran, the task scores, and then the metrics."""
    events = read_metrics(folder.path / METRICS_FILE, thin=thin)
    return merged_events(events + side_events(folder))


def side_events(folder: RunFolder) -> list[Event]:
    """Those that are written beside the metrics, and travel with them."""
    return read_metrics(folder.path / COSTS_FILE) + read_metrics(folder.path / SCORES_FILE)


def merged_events(events: Sequence[Event]) -> list[Event]:
    costs = sorted(of_kind(events, "cost"), key=lambda event: event["time"])
    latest = {event["started"]: event for event in costs}
    scores = {(each["time"], each["weights_sha256"]): each for each in of_kind(events, "scores")}
    metrics = (event for event in events if event["event"] not in ("cost", "scores"))
    return [*latest.values(), *scores.values(), *metrics]


def sessions_in(events: Sequence[Event]) -> Iterator[tuple[Event, float]]:
    """Each session's first event, and the seconds from that to its last event."""
    starts = [index for index, event in enumerate(events) if event["event"] == "session"]
    for start, stop in itertools.pairwise([*starts, len(events)]):
        yield events[start], events[stop - 1]["time"] - events[start]["time"]


def dollars_spent(events: Sequence[Event]) -> float | None:
    """None if no session had a price. One without a `cost` event counts from its metrics."""
    costs = {cost["started"]: cost for cost in of_kind(events, "cost")}
    ends, priced = {started: cost["time"] for started, cost in costs.items()}, []
    for session, seconds in sessions_in(events):
        started = max((each for each in costs if each <= session["time"] + _ROUNDING), default=None)
        if started is not None and session["time"] <= ends[started] + _LONGEST_INTERVAL_SECONDS:
            # An upload or a kill comes between two totals, and the metrics go further.
            ends[started] = max(ends[started], session["time"] + seconds)
        elif session["dollars_per_hour"]:
            priced.append((session["dollars_per_hour"], seconds))
    priced += [(costs[started]["dollars_per_hour"], end - started) for started, end in ends.items()]
    return sum(price * seconds / 3600 for price, seconds in priced) if priced else None
