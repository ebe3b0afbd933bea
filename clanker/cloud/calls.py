"""Remote calls: how they are started, the ways in which they fail, and retries."""

import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from clanker.console.log import log
from clanker.errors import ClankerError, UsageError
from clanker.planning.modal_hardware import Hardware
from clanker.serialization.tables import Table

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0


class CloudUnavailableError(ClankerError):
    """A request got no answer. It says nothing of what was asked about, and may have been done."""


class CallLostError(Exception):
    """A remote call has ended without a result: it failed, was killed, or timed out."""


class CallCancelledError(CallLostError):
    """A remote call was ended on purpose, as from Modal's dashboard."""


class SessionFailedError(ClankerError):
    """Raised out of a remote call, so that Modal records a failure and sends its alerts."""


class BillingError(UsageError):
    """Modal refuses work until the workspace's billing is changed, so no retry can help."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(
            f"The work cannot go on, since {cause}. {remedy} at https://modal.com/settings, and "
            "run the command again."
        )
        self.cause = cause


def billing_error(words: str) -> BillingError | None:
    """Only Modal's words tell these apart: a spend limit has the type of a passing rate limit."""
    if "spend limit" in words.lower():
        cause = "the Modal workspace has reached its spend limit"
        return BillingError(cause, "That is not --max-dollars: raise the workspace's budget")
    if "payment method" in words.lower():
        cause = "Modal gives no GPU to a workspace without a payment method"
        return BillingError(cause, "Free credit is not enough: add a card")
    return None


def retry_during_outage(action: Callable[[], T], most_seconds: float) -> T:
    """For that long at most. Modal's own client gives up within a second."""
    failed_at, pause = None, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return action()
        except CloudUnavailableError as error:
            if failed_at is None:
                failed_at = time.monotonic()
                log.warning("%s Trying again.", error)
            if time.monotonic() - failed_at > most_seconds:
                raise
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)


class Calls(Protocol):
    """Each method may raise CloudUnavailableError or BillingError."""

    @property
    def cancellation(self) -> type[BaseException]:
        """What is raised within a call that is cancelled or has timed out."""

    def spawn(
        self,
        function: str,
        *arguments: object,
        hardware: Hardware | None = None,
        timeout: int | None = None,
        secret: str | None = None,
    ) -> str:
        """Start a call, and return its id."""

    def result(self, call: str, seconds: float | None) -> Table | None:
        """None if the call is still queued or running after that long. Raises CallLostError."""

    def cancel(self, call: str) -> None:
        """End the call and its container by force."""

    def current(self) -> str:
        """The id of the call that this code runs in."""
