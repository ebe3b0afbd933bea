"""The ways a command ends early. Each carries one message for the user, and its exit code."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ClankerError(Exception):
    """A failure that we can explain. It is printed without a traceback."""

    exit_code = 1


class UsageError(ClankerError):
    """Bad usage or input. The message names the cause and the fix."""

    exit_code = 2


class DamagedError(UsageError):
    """A file is missing, or is not what its manifest says. The message names the file."""


class OutOfTimeError(ClankerError):
    """The time box ended before training began. The same command resumes from there."""

    exit_code = 0


@contextmanager
def unreadable_as(kind: type[UsageError], name: object = None) -> Iterator[None]:
    """Raise `kind` for a file that cannot be read. `name` stands for the file in the message."""
    try:
        yield
    except OSError as error:
        raise kind(f"{name or error.filename} cannot be read: {error.strerror}.") from None


def import_extra(module: str, extra: str, wanted_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(str(error.name), extra, wanted_by) from None


def require_extra(package: str, extra: str, wanted_by: str) -> None:
    """As `import_extra`, without the time of the import."""
    if importlib.util.find_spec(package) is None:
        raise _missing(package, extra, wanted_by)


def _missing(package: str, extra: str, wanted_by: str) -> UsageError:
    return UsageError(f"{wanted_by} needs {package}. In the checkout: pip install -e '.[{extra}]'.")


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
