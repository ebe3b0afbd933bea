"""What the Hugging Face client leaves to its callers: timeouts, retries, and plain errors."""

import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from clanker.errors import ClankerError, UsageError
from clanker.log import log

T = TypeVar("T")

TIMEOUT_VARIABLE = "CLANKER_HUB_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 60.0
_ATTEMPTS = 5
_NAME = r"\w(?:[\w.-]*\w)?"
REPO_ID = re.compile(rf"(?!.*(?:\.\.|--)){_NAME}/{_NAME}", re.ASCII)


class HubUnavailableError(ClankerError):
    """The Hub did not answer, or answered with an error that may pass."""


def timeout_seconds() -> float:
    """How long the Hub may stay silent."""
    stated = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    try:
        return max(float(stated), 0.1)
    except ValueError:
        raise UsageError(f"{TIMEOUT_VARIABLE} must be in seconds, not {stated!r}.") from None


@functools.cache
def hub_api() -> Any:
    """An HfApi whose requests time out. By default most wait for ever."""
    from huggingface_hub import HfApi, get_session, set_client_factory
    from huggingface_hub.utils import httpx

    def bound(request: Any) -> None:
        limits, phases = request.extensions.get("timeout", {}), ("connect", "read", "write", "pool")
        request.extensions["timeout"] = {p: limits.get(p) or timeout_seconds() for p in phases}

    # A factory, since the library replaces its client after a connection error.
    hooks = {"request": [*get_session().event_hooks["request"], bound]}
    set_client_factory(lambda: httpx.Client(event_hooks=hooks, follow_redirects=True, timeout=None))
    return HfApi()


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however often it was wrapped."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code
        error = error.__cause__ or error.__context__
    return None


def may_pass(error: Exception) -> bool:
    """Whether trying again could help."""
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import httpx

    if (status := status_of(error)) is not None:
        return status in (408, 409, 412, 429) or status >= 500
    passing = (httpx.TransportError, ConnectionError, TimeoutError, LocalEntryNotFoundError)
    return isinstance(error, passing) or isinstance(error.__cause__, passing)


def retrying(action: Callable[[], T], what: str, until: Callable[[], float] | None = None) -> T:
    """Try `action` until an error that cannot pass. `until` gives the last moment for a retry."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return action()
        except HubUnavailableError as error:
            reason = str(error)
        except ClankerError:
            raise
        except Exception as error:
            if not may_pass(error):
                raise
            reason = describe(error)
        pause = timeout_seconds() / 60 * 2 ** (attempt - 1)
        late = until is not None and time.time() + pause > until()
        if attempt == _ATTEMPTS or late or _is_told_to_stay_offline():
            break
        log.warning("%s failed (%s). Trying again.", what, reason)
        time.sleep(pause)
    raise HubUnavailableError(f"{what} failed: {reason}.")


def _is_told_to_stay_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def describe(error: Exception) -> str:
    if (status := status_of(error)) is not None:
        return f"the Hub answered {status}"
    return f"the Hub cannot be reached: {type(error).__name__} {error}".strip().splitlines()[0]


def download_model(repo: str, patterns: list[str]) -> str:
    """The folder in the Hub's cache that holds those of a model's files which match."""
    api = hub_api()
    try:
        return retrying(
            lambda: api.snapshot_download(repo, allow_patterns=patterns), f"Downloading {repo}"
        )
    except (OSError, ValueError) as error:
        if status_of(error) is None and not isinstance(error, ValueError):
            raise
        raise UsageError(
            f"{repo} is not a path here, nor a model that you can read on the Hub. Check the "
            "name; for a private or gated model, accept its terms and run `hf auth login`."
        ) from None
