"""What a run has cost, estimated from Modal's prices, its containers' time and what it uploaded.

It is kept on the volume, a file for each container, so none overwrites another and none expires.
"""

import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from clanker.cloud.request import new_id
from clanker.devices.gpu_specs import EGRESS_DOLLARS_PER_GIB, FREE_EGRESS_GIB
from clanker.run_control.spending import Balance
from clanker.serialization.manifest import write_file

BILLS = ".bills"
LIMIT_FILE = "limit.json"
PLATFORM_SECONDS = 3.0  # billed beside ours, while a container's runtime starts and ends


@dataclass(frozen=True)
class Account(Balance):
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

    def with_limit(self, dollars: float | None) -> "Account":
        """A limit that a command gives takes the place of the remembered one."""
        return replace(self, limit=dollars or self.limit)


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
        self.beat_seconds = self._ahead_seconds = beat_seconds
        self._dollars, self._egress_bytes = 0.0, 0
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
        """Whether egress, which the time box did not allow for, leaves money only to end."""
        dollars = self._dollars + ending_seconds / 3600 * self._rate
        ended = self.earlier.plus(dollars, self._egress_bytes + ending_bytes)
        pays_egress = ended.egress_dollars > self.earlier.egress_dollars
        return pays_egress and ended.seconds_left(self._rate) <= 0

    def close(self) -> None:
        self._ahead_seconds = 0.0
        self.update()
