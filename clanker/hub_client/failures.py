"""What went wrong with the Hub, and whether trying again could help."""

from collections.abc import Iterator

from clanker.console.log import format_duration
from clanker.errors import ClankerError, UsageError


class HubUnavailableError(ClankerError):
    """The Hub did not answer, or answered with a transient error."""


class RateLimitedError(HubUnavailableError):
    """The Hub asks for a wait that would outlast the time box."""

    @classmethod
    def for_wait(cls, seconds: float) -> "RateLimitedError":
        return cls(
            f"the Hub's rate limit lasts another {format_duration(seconds)}, which is more than "
            "the time box has left"
        )


class HubRefusedError(UsageError):
    """The Hub said no, and would again. `detail` is the client's own account of it."""

    def __init__(self, message: str, status: int | None, detail: str = "") -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and each one that it wraps."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however often it was wrapped."""
    for cause in causes(error):
        if isinstance(cause, HubRefusedError):
            return cause.status
        if (response := getattr(cause, "response", None)) is not None:
            return response.status_code
    return None


def is_transient(error: Exception) -> bool:
    """Whether trying again could help."""
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import httpx

    if (status := status_of(error)) is not None:
        return status in (408, 409, 412, 429) or status >= 500
    passing = (httpx.TransportError, ConnectionError, TimeoutError, LocalEntryNotFoundError)
    return isinstance(error, passing) or isinstance(error.__cause__, passing)


def is_full_quota(detail: str) -> bool:
    """Judged by the words, since the status may be 400, 403 or 413, and Xet passes on none."""
    return any(words in detail.lower() for words in ("storage limit", "storage quota"))


def describe(error: Exception) -> str:
    if (status := status_of(error)) is not None:
        return f"the Hub answered {status}"
    return f"the Hub cannot be reached: {type(error).__name__} {error}".strip().splitlines()[0]
