"""What our code needs of a cloud, and what it records there. `adapter` provides it from Modal."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from clanker.cloud.calls import (
    BillingError,
    CallCancelledError,
    CallLostError,
    Calls,
    retry_during_outage,
)
from clanker.cloud.ledger import Ledger
from clanker.cloud.store import LEASE_SECONDS, KeyValueStore, Lease
from clanker.planning.modal_hardware import Hardware
from clanker.run_folder.run import RunFolder
from clanker.serialization.tables import Table

T = TypeVar("T")
Role = Literal["coordinator", "worker"]  # a worker prepares or trains


class Volume(Protocol):
    """`commit` and `reload` are for containers, and the rest for the laptop."""

    def commit(self) -> None: ...
    def reload(self) -> None: ...
    def upload(self, files: dict[str, Path]) -> None: ...
    def remove(self, folder: str) -> None: ...

    def names(self, folder: str) -> list[str]:
        """Empty if there is no such folder."""

    def chunks(self, path: str) -> Iterator[bytes]:
        """Raises FileNotFoundError."""


@dataclass(frozen=True)
class CloudServices:
    root: Path  # under which the volumes are mounted
    data: Volume
    runs: Volume
    store: KeyValueStore
    chains: KeyValueStore
    calls: Calls
    lease_seconds: float = LEASE_SECONDS
    outage_leases: float = 2.0  # how long an outage is waited out, which a GPU pays for
    app_name: str = "clanker-diffusion"
    started: float = field(default_factory=time.time)  # this container
    ask_rates: Callable[[], dict[str, float]] = dict  # empty if the cloud does not report them

    @cached_property
    def rates(self) -> dict[str, float]:
        """Today's prices, or else the last that were reported, such as to this session's laptop."""
        if rates := self.ask_rates():
            self.write("rates", rates)
        return rates or self.read("rates") or {}

    def dollars_per_hour(self, hardware: Hardware) -> float:
        return hardware.dollars_per_hour_at(self.rates)

    @property
    def data_root(self) -> Path:
        return self.root / "data"

    @property
    def runs_root(self) -> Path:
        return self.root / "checkpoints"

    def folder(self, run: str) -> RunFolder:
        return RunFolder(self.runs_root / run)

    def ledger(self, run: str) -> Ledger:
        return Ledger(self.runs_root, run)

    def with_volume_names(self, text: str) -> str:
        """Paths under the mounts, as the user's machine knows them. On Modal a mount is a link."""
        for volume in ("checkpoints", "data"):
            mount = f"{self.root.as_posix()}/{volume}"
            either = "|".join(map(re.escape, (mount, os.path.realpath(mount))))
            text = re.sub(rf"(?<![\w/])(?:{either})\b/?", f"{self.app_name}-{volume}:/", text)
        return text

    def retrying(self, action: Callable[[], T]) -> T:
        return retry_during_outage(action, self.outage_leases * self.lease_seconds)

    def read(self, key: str) -> Any:
        return self.retrying(lambda: self.store.get(key))

    def write(self, key: str, value: object) -> None:
        self.retrying(lambda: self.store.put(key, value))

    def write_once(self, key: str, value: object) -> Any:
        """The value that was written first, which may be another's."""
        self.retrying(lambda: self.store.put(key, value, skip_if_exists=True))
        return self.read(key)

    def reload(self, *volumes: Volume) -> None:
        for volume in volumes:
            self.retrying(volume.reload)

    def session_lease(self, run: str, holder: str = "") -> Lease:
        """Held by the call that coordinates a session, from before prep to after training."""
        return Lease(self.store, f"session/{run}", holder, self.lease_seconds)

    def writer_lease(self, run: str, holder: str = "") -> Lease:
        """Held by the one container that may write to the run's folder."""
        return Lease(self.store, f"writer/{run}", holder, self.lease_seconds)

    def prep_lease(self, holder: str) -> Lease:
        return Lease(self.store, "prep", holder, self.lease_seconds)

    def wait(self, call: str) -> Table:
        """The call's result. It runs on through an outage, so the wait does too."""
        result = retry_during_outage(lambda: self.calls.result(call, None), math.inf)
        assert result is not None
        return result

    def note_call(self, run: str, role: Role, call: str, request_id: str) -> None:
        """A call that waits for a machine, or through an outage, is alive without a lease."""
        self.write(f"{role}/{run}", {"call": call, "request": request_id})

    def unfinished_calls(self, run: str, other_than_request: str = "") -> list[str]:
        """Of the run's last session. The worker comes first."""
        notes = [self.read(f"{role}/{run}") for role in ("worker", "coordinator")]
        calls = [note["call"] for note in notes if note and note["request"] != other_than_request]
        return [call for call in calls if self._is_unfinished(call)]

    def was_cancelled(self, run: str) -> bool:
        """Whether the coordinator of the run's last session was ended on purpose.

        Raises BillingError if that is why Modal ended it.
        """
        note = self.read(f"coordinator/{run}")
        return note is not None and self._state_of(note["call"]) == "cancelled"

    def is_alive(self, run: str) -> bool:
        leases = (self.session_lease(run), self.writer_lease(run))
        held = any(self.retrying(lease.is_held) for lease in leases)
        return held or bool(self.unfinished_calls(run))

    def ask_to_stop(self, run: str, stopping: bool = True) -> None:
        """It also pauses the run's chain, until a command says to go on."""
        self.write(stop_key(run), stopping)

    def is_asked_to_stop(self, run: str) -> bool:
        return bool(self.read(stop_key(run)))

    def _is_unfinished(self, call: str) -> bool:
        try:
            return self._state_of(call) == "unfinished"
        except BillingError:
            return False

    def _state_of(self, call: str) -> Literal["unfinished", "cancelled", "ended"]:
        try:
            result = self.retrying(lambda: self.calls.result(call, 0))
        except CallCancelledError:
            return "cancelled"
        except CallLostError:
            return "ended"
        return "unfinished" if result is None else "ended"


def stop_key(run: str) -> str:
    return f"stop/{run}"
