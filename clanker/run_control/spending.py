"""--max-dollars, on a rented machine and on Modal: a session is cut to what the limit has left."""

import math
from dataclasses import dataclass

from clanker.errors import UsageError
from clanker.run_control.options import SessionOptions
from clanker.run_folder.costs import dollars_spent, read_events
from clanker.run_folder.run import RunFolder
from clanker.system.processes import Overrun

_SHORTEST_SESSION_SECONDS = 600.0


@dataclass(frozen=True)
class Balance:
    """What a run has spent and may spend, in dollars."""

    spent: float = 0.0
    limit: float | None = None

    def seconds_left(self, dollars_per_hour: float) -> float:
        if self.limit is None:
            return math.inf
        return (self.limit - self.spent) / dollars_per_hour * 3600

    def can_afford(self, dollars_per_hour: float, wanted_seconds: float) -> bool:
        """False if what is left would only pay for starting up."""
        shortest_seconds = min(wanted_seconds / 2, _SHORTEST_SESSION_SECONDS)
        return self.seconds_left(dollars_per_hour) >= shortest_seconds

    def require(self, dollars_per_hour: float, wanted_seconds: float) -> None:
        if not self.can_afford(dollars_per_hour, wanted_seconds):
            raise UsageError(f"Nothing is started, since {self.limit_reached}.")

    def within_limit(self, dollars_per_hour: float, wanted_seconds: float) -> float:
        """What to ask for on a machine that is rented already, where a small limit is of use."""
        return min(wanted_seconds, Balance(0, self.limit).seconds_left(dollars_per_hour) / 2)

    def box_seconds(self, dollars_per_hour: float, wanted_seconds: float) -> float:
        """A session's time box. Where the limit cuts it, money is kept back for an overrun."""
        left = self.seconds_left(dollars_per_hour)
        return min(wanted_seconds, left - min(Overrun.MOST, left / 5))

    @property
    def limit_reached(self) -> str:
        return (
            f"the spending limit is reached: ${self.spent:,.2f} of ${self.limit:,.2f} is spent, "
            "and the rest does not pay for a session. Raise --max-dollars to go on"
        )


def affordable_deadline(
    folder: RunFolder,
    max_dollars: float | None,
    options: SessionOptions,
    started: float,
    deadline: float,
) -> float:
    """When a session on this machine must end. One too short to be of use is refused."""
    if max_dollars is None:
        return deadline
    if options.dollars_per_hour is None:
        raise UsageError(
            f"The run has a spending limit of ${max_dollars:,.2f} (--max-dollars), so give this "
            "machine's price with --dollars-per-hour."
        )
    others = [event for event in read_events(folder, thin=True) if event.get("started") != started]
    balance = Balance(dollars_spent(others) or 0.0, max_dollars)
    price, wanted_seconds = options.dollars_per_hour, deadline - started
    balance.require(price, balance.within_limit(price, wanted_seconds))
    return started + balance.box_seconds(price, wanted_seconds)
