"""The ways a command ends early. Each carries one message for the user, and its exit code."""

import importlib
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
    """The time box ended before training began. The same command goes on from there."""

    exit_code = 0


def import_extra(module: str, extra: str, wanted_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{wanted_by} needs {error.name}. In the checkout: pip install -e '.[{extra}]'."
        ) from None


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
