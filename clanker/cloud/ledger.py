"""What a run has cost, estimated from Modal's prices, its containers' time and what it uploaded.

It is kept on the volume, a file for each container, so none overwrites another and none expires.
"""

import json
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from clanker.cloud.request import new_id
from clanker.devices.cards import EGRESS_DOLLARS_PER_GIB, FREE_EGRESS_GIB
from clanker.manifest import write_file

BILLS = ".bills"
LIMIT_FILE = "limit.json"
PLATFORM_SECONDS = 3.0  # billed beside ours, while a container's runtime starts and ends
_SHORTEST_SESSION_SECONDS = 600.0
_OVERRUN_SECONDS = 120.0  # by which a session may outlast its box


@dataclass(frozen=True)
class Account:
    spent: float = 0.0
    limit: float | None = None
    egress_bytes: int = 0  # whose price is part of `spent`

    @classmethod
    def of(cls, contents: Iterable[bytes]) -> "Account":
        tables = []
        for content in contents:
            with suppress(ValueError):  # a volume may keep a half-written file
                tables.append(json.loads(content))
        limit = next((table["max_dollars"] for table in tables if "max_dollars" in table), None)
        dollars, egress_bytes = (
            sum(table.get(key, 0) for table in tables) for key in ("dollars", "egress_bytes")
        )
        return cls(limit=limit).plus(dollars, egress_bytes)

    @property
    def egress_dollars(self) -> float:
        """A run counts the workspace's free allowance as its own, as it cannot see other use."""
        return max(self.egress_bytes / 2**30 - FREE_EGRESS_GIB, 0) * EGRESS_DOLLARS_PER_GIB

    def plus(self, dollars: float, egress_bytes: int) -> "Account":
        after = replace(self, egress_bytes=self.egress_bytes + egress_bytes)
        added = dollars + after.egress_dollars - self.egress_dollars
        return replace(after, spent=self.spent + added)

    def seconds_left(self, dollars_per_hour: float) -> float:
        if self.limit is None:
            return math.inf
        return (self.limit - self.spent) / dollars_per_hour * 3600

    def affordable_seconds(self, dollars_per_hour: float, wanted_seconds: float) -> float:
        """0 if what is left would only pay for starting up."""
        seconds = min(self.seconds_left(dollars_per_hour), wanted_seconds)
        return seconds if seconds >= min(wanted_seconds / 2, _SHORTEST_SESSION_SECONDS) else 0.0

    def box_seconds(self, dollars_per_hour: float, wanted_seconds: float) -> float:
        """A session's time box. Where the limit cuts it, money is kept back for an overrun."""
        left = self.seconds_left(dollars_per_hour)
        return min(wanted_seconds, left - min(_OVERRUN_SECONDS, left / 5))

    @property
    def complaint(self) -> str:
        return (
            f"the spending limit is reached: ${self.spent:,.2f} of ${self.limit:,.2f} is spent, "
            "and the rest does not pay for a session. Raise --max-dollars to go on"
        )


@dataclass(frozen=True)
class Ledger:
    runs_root: Path
    run: str

    @property
    def path(self) -> Path:
        return self.runs_root / BILLS / self.run

    def account(self) -> Account:
        return Account.of(path.read_bytes() for path in self.path.glob("*.json"))

    def set_limit(self, dollars: float | None) -> None:
        if dollars is not None:
            self.write(LIMIT_FILE, {"max_dollars": dollars})

    def write(self, name: str, table: dict[str, float]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self.path / name, json.dumps(table).encode())


class Bill:
    """One container's. It is rewritten at each beat, a beat ahead, so that a kill loses nothing."""

    def __init__(
        self, ledger: Ledger, dollars_per_hour: float, started: float, beat_seconds: float
    ) -> None:
        self.earlier = ledger.account()  # the run's, without this bill
        self._ledger, self._rate, self._started = ledger, dollars_per_hour, started
        self._name, self._lock = f"{new_id()}.json", threading.Lock()
        self._ahead_seconds, self._dollars = beat_seconds, 0.0
        self._egress_bytes = 0
        self.update()

    def update(self, egress_bytes: int = 0) -> None:
        """`egress_bytes` is all that this container has uploaded."""
        with self._lock:
            self._egress_bytes = max(self._egress_bytes, egress_bytes)
            seconds = time.time() - self._started + PLATFORM_SECONDS + self._ahead_seconds
            self._dollars = seconds / 3600 * self._rate
            table = {"seconds": seconds, "dollars": self._dollars}
            self._ledger.write(self._name, {**table, "egress_bytes": self._egress_bytes})

    def egress_uses_up_limit(self, ending_seconds: float, ending_bytes: int) -> bool:
        """Whether only the session's ending is still paid for. Its box allowed for no egress."""
        dollars = self._dollars + ending_seconds / 3600 * self._rate
        ended = self.earlier.plus(dollars, self._egress_bytes + ending_bytes)
        pays_egress = ended.egress_dollars > self.earlier.egress_dollars
        return pays_egress and ended.seconds_left(self._rate) <= 0

    def close(self) -> None:
        self._ahead_seconds = 0.0
        self.update()
