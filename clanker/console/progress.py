"""The progress of a long job: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from clanker.console.log import format_duration, log

_LINE_SECONDS = 10.0


@contextmanager
def progress_bar(
    what: str, unit: str, start: float = 0
) -> Iterator[Callable[[float, float], None]]:
    """Yields a function to call with the amount done and the amount expected."""
    began = shown = time.monotonic()

    def describe(done: float, total: float) -> str:
        rate = max(done - start, 1) / max(time.monotonic() - began, 1e-3)
        left = format_duration(max(total - done, 0) / rate)
        return f"{done / 1e6:,.1f}M {unit}, {rate / 1e6:.1f}M {unit}/s, {left} left"

    def write_line(done: float, total: float) -> None:
        nonlocal shown
        if time.monotonic() - shown > _LINE_SECONDS:
            shown = time.monotonic()
            log.info("%s: %s", what, describe(done, total))

    if not sys.stderr.isatty():
        yield write_line
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = (what, BarColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, description=describe(done, total)
        )
