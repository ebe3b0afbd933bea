"""The form in which a request is refused, which is OpenAI's."""

from collections.abc import Iterator
from contextlib import contextmanager

from clanker.errors import UsageError
from clanker.serialization.tables import Table


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body: Table = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def unsupported(name: str, reason: str) -> ApiError:
    message = f"The parameter {name} is not supported. {reason}".rstrip()
    return ApiError(400, message, name, "unsupported_parameter")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="server_shutting_down")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Bad input within the block is that parameter's fault."""
    try:
        yield
    except UsageError as error:
        raise ApiError(400, str(error)[:1000], param) from None
