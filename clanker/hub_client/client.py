"""The Hub's client, set up so that every request times out, waits out a rate limit, and reads
public data even when the user's token has expired.

The library has one HTTP client a process, which `datasets` shares, so these settings do too.
"""

import functools
import math
import os
import re
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from clanker.console.log import format_duration, log
from clanker.errors import UsageError
from clanker.hub_client.failures import RateLimitedError

TIMEOUT_VARIABLE = "CLANKER_HUB_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 60.0
_NAME = r"\w(?:[\w.-]*\w)?"
REPO_ID = re.compile(rf"(?!.*(?:\.\.|--)){_NAME}/{_NAME}", re.ASCII)

_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # none remaining, for t seconds
_WINDOW_SECONDS = 300  # over which the Hub counts requests
_MOST_WINDOWS = 6  # that one request waits out


def timeout_seconds() -> float:
    """How long the Hub may stay silent."""
    stated = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    try:
        return max(float(stated), 0.1)
    except ValueError:
        raise UsageError(f"{TIMEOUT_VARIABLE} must be in seconds, not {stated!r}.") from None


def announce_wait(seconds: float) -> None:
    log.warning("The Hub's rate limit is reached. Waiting %s.", format_duration(seconds))


@functools.cache
def announce_refused_token() -> None:
    """Once a process."""
    log.warning(
        "The Hub refuses your access token: it has expired, or was revoked. Public data is read "
        "without it. Run `hf auth login` again, or set HF_TOKEN to a new token."
    )


@dataclass
class RequestPolicy:
    deadline: float = math.inf  # which no wait for a rate limit may pass
    on_wait: Callable[[float], None] = announce_wait
    on_refused_token: Callable[[], None] = announce_refused_token

    def attempts(self, request: Any) -> Generator[Any, Any, None]:
        """As httpx's authentication flows do, yield the request each time that it is to be sent."""
        from huggingface_hub import constants
        from huggingface_hub.utils import httpx

        response = yield request
        for _ in range(_MOST_WINDOWS):
            if not isinstance(request.stream, httpx.ByteStream):
                return  # a file's content cannot be sent a second time from here
            if _is_read_with_refused_token(request, response):
                self.on_refused_token()
                # Xet makes requests of its own, with whatever token the library hands it.
                constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
                del request.headers["authorization"]
            elif (seconds := _asked_wait_seconds(response)) is not None:
                if time.time() + seconds > self.deadline:
                    raise RateLimitedError.for_wait(seconds)
                self.on_wait(seconds)
                time.sleep(seconds)
            else:
                return
            response = yield request


def _is_read_with_refused_token(request: Any, response: Any) -> bool:
    reads = request.method in ("GET", "HEAD") or "/paths-info" in request.url.path
    return reads and response.status_code == 401 and "authorization" in request.headers


def _asked_wait_seconds(response: Any) -> float | None:
    if response.status_code != 429:
        return None
    stated = _RATE_LIMIT.findall(response.headers.get("ratelimit", ""))
    stated = stated or re.findall(r"^\d+$", response.headers.get("retry-after", ""))
    if not stated:
        return None
    return min(max(map(int, stated)), _WINDOW_SECONDS) + 1.0  # the Hub rounds down


def hub_api(deadline: float = math.inf) -> Any:
    """An HfApi. From now on, no request of this process waits for a rate limit past `deadline`."""
    from huggingface_hub import HfApi

    request_policy().deadline = deadline
    return HfApi()


@functools.cache
def request_policy() -> RequestPolicy:
    """The one policy of this process. Asking for it first puts it in force."""
    from huggingface_hub import get_session, set_client_factory
    from huggingface_hub.utils import httpx

    def add_timeouts(request: Any) -> None:
        """By default, most requests wait for ever."""
        limits, phases = request.extensions.get("timeout", {}), ("connect", "read", "write", "pool")
        request.extensions["timeout"] = {p: limits.get(p) or timeout_seconds() for p in phases}

    policy = RequestPolicy()

    class Flow(httpx.Auth):
        def auth_flow(self, request: Any) -> Generator[Any, Any, None]:
            return policy.attempts(request)

    # A factory, since the library replaces its client after a connection error.
    hooks = {"request": [*get_session().event_hooks["request"], add_timeouts]}
    set_client_factory(
        lambda: httpx.Client(auth=Flow(), event_hooks=hooks, follow_redirects=True, timeout=None)
    )
    return policy
