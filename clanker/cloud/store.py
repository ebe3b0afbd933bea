"""A small key-value store that all containers see, and leases made from it.

File locks mean nothing on a volume, and the store has no compare-and-swap. So a lease has numbered
generations: whoever first writes the next one holds it, for as long as its heartbeat goes on.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

LEASE_SECONDS = 60.0
_BEATS_PER_LEASE = 12


class KeyValueStore(Protocol):
    """Each method may raise CloudUnavailableError."""

    def get(self, key: str) -> Any: ...
    def put(self, key: str, value: Any, *, skip_if_exists: bool = False) -> bool: ...
    def items(self) -> Iterable[tuple[str, Any]]: ...


@dataclass
class Lease:
    store: KeyValueStore
    name: str
    holder: str = ""
    seconds: float = LEASE_SECONDS
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        self._generation, self._confirmed_at = 0, -float("inf")

    @property
    def beat_seconds(self) -> float:
        return self.seconds / _BEATS_PER_LEASE

    def is_held(self) -> bool:
        return self._is_fresh(self._latest()[1])

    def last_beat(self) -> float | None:
        """By its holder's clock."""
        entry = self._latest()[1]
        return None if entry is None else entry["beat"]

    def try_take(self) -> bool:
        """A holder may take its own lease again, as a restarted call does."""
        now = self.clock()
        generation, entry = self._latest()
        if self._is_fresh(entry) and entry["holder"] != self.holder:
            return False
        mine = {"holder": self.holder, "beat": now}
        if not self.store.put(f"{self.name}/{generation + 1}", mine, skip_if_exists=True):
            return False
        self._generation, self._confirmed_at = generation + 1, now
        self.store.put(f"{self.name}/hint", self._generation)
        return True

    def take_unless_alive(self) -> bool:
        """Wait out a dead holder, and give up as soon as one shows life."""
        first = self._latest()[1]
        while not self.try_take():
            time.sleep(self.beat_seconds / 2)
            entry = self._latest()[1]
            if self._is_fresh(entry) and entry != first and entry["holder"] != self.holder:
                return False
        return True

    def take(self, most_seconds: float = float("inf")) -> bool:
        began = self.clock()
        while not self.try_take():
            if self.clock() - began > most_seconds:
                return False
            time.sleep(self.beat_seconds / 2)
        return True

    @property
    def share_lapsed(self) -> float:
        """Of the time since the last heartbeat that got through. At 1, another may take over."""
        return (self.clock() - self._confirmed_at) / self.seconds

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep a lease that was taken, and give it up at the end."""
        done = threading.Event()

        def beat() -> None:
            pause = self.beat_seconds
            while not done.wait(pause):
                try:
                    self._beat()
                    pause = self.beat_seconds
                except Exception:  # whatever the store raises, `share_lapsed` then grows
                    pause = self.beat_seconds / 10
            with suppress(Exception):
                self.release()

        thread = threading.Thread(target=beat, name=f"lease {self.name}", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(self.seconds / 6)

    def release(self) -> None:
        self._write(-float("inf"))

    def _beat(self) -> None:
        now = self.clock()
        if self.share_lapsed < 1:  # a lapsed lease stays lapsed: someone may be taking it now
            self._write(now)
            superseded = self.store.get(f"{self.name}/{self._generation + 1}") is not None
            self._confirmed_at = -float("inf") if superseded else now

    def _write(self, beat: float) -> None:
        self.store.put(f"{self.name}/{self._generation}", {"holder": self.holder, "beat": beat})

    def _is_fresh(self, entry: Any) -> bool:
        return entry is not None and self.clock() - entry["beat"] < self.seconds

    def _latest(self) -> tuple[int, Any]:
        generation = self.store.get(f"{self.name}/hint") or 0
        entry = self.store.get(f"{self.name}/{generation}")
        while (later := self.store.get(f"{self.name}/{generation + 1}")) is not None:
            generation, entry = generation + 1, later
        return generation, entry
