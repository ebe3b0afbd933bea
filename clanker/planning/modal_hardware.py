"""A container on Modal, and its hourly price."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from clanker.devices.gpu_specs import CORE_DOLLARS, GIB_DOLLARS, name_on_modal, parse_gpu

MOST_HOURS = 23.5  # of a session: Modal ends a call after a day, and the backstop needs room
_COORDINATOR_DOLLARS = 0.03  # an hour, for its eighth of a core that cannot be preempted
_BILLED_AS = {"A10": "a10g", "RTX-PRO-6000": "rtx6000"}  # other cards' rates have their names


@dataclass(frozen=True)
class Hardware:
    cores: int
    memory_gib: int
    gpu: str | None = None

    @classmethod
    def with_gpu(cls, gpu: str) -> "Hardware":
        """Host memory holds a copy of the state, and each rank's libraries."""
        _, count = parse_gpu(gpu)
        return cls(2 + 2 * count, 24 + 8 * count, name_on_modal(gpu))

    @property
    def dollars_per_hour(self) -> float:
        """At the prices of our own table."""
        return self.dollars_per_hour_at({})

    def dollars_per_hour_at(self, rates: Mapping[str, float]) -> float:
        """`rates` are Modal's, by its names. The table stands in for each one that is missing."""
        return _COORDINATOR_DOLLARS + sum(
            count * (rates[name] if _is_quoted(name, rates) else listed)
            for name, count, listed in self._billed_items()
        )

    def is_priced_by(self, rates: Mapping[str, float]) -> bool:
        return all(_is_quoted(name, rates) for name, _, _ in self._billed_items())

    def _billed_items(self) -> list[tuple[str, int, float]]:
        """Modal's name for each rate, how many are billed, and the table's price for one."""
        items = [
            ("cpu_hour_cost", self.cores, CORE_DOLLARS),
            ("mem_gib_hour_cost", self.memory_gib, GIB_DOLLARS),
        ]
        if self.gpu:
            card, count = parse_gpu(self.gpu)
            name = _BILLED_AS.get(card.name, card.name.lower().replace("-", "_"))
            items.append((f"gpu_hour_cost_{name}", count, card.dollars_per_hour))
        return items


PREP_HARDWARE = Hardware(cores=8, memory_gib=16)


def _is_quoted(name: str, rates: Mapping[str, float]) -> bool:
    """A rate of zero, or one that is no number, would turn a spending limit off."""
    return 0 < rates.get(name, 0) < math.inf
