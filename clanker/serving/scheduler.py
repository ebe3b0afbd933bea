"""One thread that owns the network, and decodes all requests together.

A sequence joins the batch between two passes and leaves it when it ends or is cancelled, so none
waits for a longer one.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clanker.console.log import log
from clanker.errors import summary_of
from clanker.inference.generation import Generation, Generator
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Request
from clanker.serialization.tables import Table
from clanker.serving.denoising import Trace
from clanker.serving.errors import ApiError, shutting_down
from clanker.serving.shaping import RequestShaper


@dataclass(eq=False)
class Choice:
    """One sequence of a reply. The scheduler's thread writes its results, `finish_reason` last."""

    request: Request
    options: SamplingOptions
    notify: Callable[[], None]
    score: Callable[[Generation], Table] | None = None  # for its log-probabilities
    trace: Trace | None = None
    is_cancelled: bool = False
    text: str = ""
    new_tokens: int = 0
    logprobs: Table | None = None
    error: ApiError | None = None
    finish_reason: str | None = None


class Scheduler:
    def __init__(self, generator: Generator, max_active: int, max_waiting: int) -> None:
        self._generator = generator
        self._max_active, self._max_waiting = max_active, max_waiting
        self._waiting: deque[Choice] = deque()
        self._active: dict[Choice, Generation] = {}
        self._batch: list[Choice] = []  # the active ones, and those that are joining them
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="decoding", daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice]) -> None:
        """All of them, or none."""
        with self._changed:
            if self._is_closed:
                raise shutting_down()
            if len(choices) > self._max_waiting:
                raise ApiError(400, f"A request may ask for {self._max_waiting} choices.", "n")
            if len(self._waiting) + len(choices) > self._max_waiting:
                message = f"The queue of {self._max_waiting} sequences is full. Try again soon."
                raise ApiError(429, message, code="rate_limit_exceeded")
            self._waiting.extend(choices)
            self._changed.notify()

    def cancel(self, choices: Sequence[Choice]) -> None:
        with self._changed:
            for choice in choices:
                choice.is_cancelled = True
            self._waiting = deque(choice for choice in self._waiting if not choice.is_cancelled)

    def load(self) -> Table:
        return {"active": len(self._active), "waiting": len(self._waiting)}

    def abandon(self) -> None:
        """End every unfinished choice with an error, without waiting for the pass under way."""
        with self._changed:
            self._is_closed = True
            for choice in [*self._batch, *self._waiting]:
                if choice.finish_reason is None:
                    choice.error = shutting_down()
                    choice.notify()
            self._changed.notify()

    def close(self) -> None:
        self.abandon()
        self._thread.join()

    def _work(self) -> None:
        while (admitted := self._admit()) is not None:
            batch = [*self._active, *admitted]
            try:
                for choice in admitted:
                    self._active[choice] = self._generator.begin(choice.request, choice.options)
                self._step()
            except Exception as error:  # such as running out of memory. Later requests may fit
                log.error("Decoding failed: %s", summary_of(error))
                self._drop(list(self._active))
                for choice in batch:
                    if choice.finish_reason is None:
                        choice.error = ApiError(500, f"Decoding failed: {summary_of(error)}")
            for choice in batch:
                choice.notify()
            self._drop([each for each in self._active if each.finish_reason or each.is_cancelled])
        self._drop(list(self._active))

    def _drop(self, choices: Sequence[Choice]) -> None:
        if choices:
            self._generator.runner.cancel([self._active.pop(choice) for choice in choices])

    def _admit(self) -> list[Choice] | None:
        """Waits for work. Returns the choices that join the batch, or None once it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._active or self._waiting or self._is_closed)
            if self._is_closed:
                return None
            batch = self._batch = list(self._active)
            while self._waiting and (not batch or self._fits([*batch, self._waiting[0]])):
                batch.append(self._waiting.popleft())
            return batch[len(self._active) :]

    def _fits(self, batch: Sequence[Choice]) -> bool:
        lengths = [min(choice.request.length, self._generator.context) for choice in batch]
        return len(batch) <= self._max_active and self._generator.runner.fits(lengths)

    def _step(self) -> None:
        self._generator.runner.step(list(self._active.values()))
        for choice, generation in self._active.items():
            is_done = generation.finish_reason is not None
            if choice.request.stop_ids or choice.request.suffix_tokens:
                choice.text = generation.text
            elif is_done:  # its gaps are filled
                choice.text = generation.whole_text
            if choice.trace is not None:
                choice.trace.record(generation)
            if is_done:
                shaper = generation.state.shaper
                if isinstance(shaper, RequestShaper) and shaper.matcher and shaper.matcher.error:
                    message = f"The answer could not be held to its schema: {shaper.matcher.error}"
                    choice.error = ApiError(400, message, "response_format")
                choice.new_tokens = generation.new_tokens
                try:
                    choice.logprobs = choice.score(generation) if choice.score else None
                except Exception as error:  # its own pass, so the others are not failed for it
                    choice.error = ApiError(500, f"Scoring failed: {summary_of(error)}")
                choice.finish_reason = generation.finish_reason
