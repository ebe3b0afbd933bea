"""When a session stops: in time for its last save and upload, or on a signal."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable

from clanker.console.log import log
from clanker.recipe.schema import StepShape
from clanker.system.processes import Overrun, exit_at_once

_EXIT_SECONDS = 1.5
_UPLOAD_SECONDS_AFTER_SIGNAL = 25.0


class TimeBox:
    def __init__(self, deadline: float, clock: Callable[[], float] | None = None) -> None:
        self.deadline, self.clock = deadline, clock or time.time
        self.signal = 0
        self._interrupts = 0
        self._signalled_at = float("inf")
        self._steps: deque[tuple[float, StepShape]] = deque(maxlen=8)

    def on_signal(self, number: int) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            exit_at_once(number)
        if not self.signal:
            is_typed = number == signal.SIGINT and os.isatty(2)
            advice = " Another Ctrl-C exits at once, without the save." if is_typed else ""
            log.info("Saving and stopping.%s", advice)
        self.note_signal(number)

    def note_signal(self, number: int) -> None:
        """A hang-up is followed by no kill and nobody waits, so it does not hurry the upload."""
        self.signal = self.signal or number
        if number in (signal.SIGINT, signal.SIGTERM):
            self._signalled_at = min(self._signalled_at, self.clock())

    def note_step(self, seconds: float, shape: StepShape) -> None:
        self._steps.append((seconds, shape))

    def seconds_left(self) -> float:
        return self.deadline - self.clock()

    def slowest_step(self, shape: StepShape) -> float:
        """The most seconds that a step of that shape should take. A new stage may be slower."""
        estimates = (
            seconds * max(2, shape.tokens * shape.span / (timed.tokens * timed.span))
            for seconds, timed in self._steps
        )
        return max(estimates, default=0)

    def has_time(self, shape: StepShape, reserve_seconds: float) -> bool:
        """Whether a step of that shape and the reserve after it fit in the time box."""
        return self.seconds_left() > self.slowest_step(shape) + reserve_seconds + _EXIT_SECONDS

    def upload_deadline(self, saved_at: float) -> float:
        """When the last upload must end. It may be late, since a lost run costs more."""
        in_box = self.deadline - _EXIT_SECONDS / 2
        shortest = saved_at + _UPLOAD_SECONDS_AFTER_SIGNAL
        by_the_box = in_box if shortest < in_box else max(shortest, self.deadline + Overrun.UPLOAD)
        return min(by_the_box, max(self._signalled_at, saved_at) + _UPLOAD_SECONDS_AFTER_SIGNAL)
