"""Trying again after a transient error of the Hub."""

import time
from collections.abc import Callable
from typing import TypeVar

from clanker.console.log import log
from clanker.errors import ClankerError
from clanker.hub_client.client import timeout_seconds
from clanker.hub_client.failures import (
    HubUnavailableError,
    RateLimitedError,
    describe,
    is_transient,
)

T = TypeVar("T")

_ATTEMPTS = 5


def retrying(action: Callable[[], T], what: str, until: Callable[[], float] | None = None) -> T:
    """Try `action` again after each transient error. `until` gives the last moment for a retry."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return action()
        except RateLimitedError as error:
            reason = str(error)
            break
        except HubUnavailableError as error:
            reason = str(error)
        except ClankerError:
            raise
        except Exception as error:
            if not is_transient(error):
                raise
            reason = describe(error)
        pause = timeout_seconds() / 60 * 2 ** (attempt - 1)
        late = until is not None and time.time() + pause > until()
        if attempt == _ATTEMPTS or late or _is_told_to_stay_offline():
            break
        log.warning("%s failed (%s). Trying again.", what, reason)
        time.sleep(pause)
    raise HubUnavailableError(f"{what} failed: {reason.rstrip('.')}.")


def _is_told_to_stay_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()
