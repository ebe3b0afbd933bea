"""The `clanker` command: finds a subcommand, runs it, and turns its end into an exit code.

A subcommand is the `command` of the module of its name. Those modules import torch and other
heavy libraries only inside their functions, so --help answers at once.
"""

import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import click

from clanker import __version__
from clanker.cli.hints import explain_usage, unknown_command
from clanker.console.log import log_to_stderr, printable, redact
from clanker.console.streams import fill_closed_streams
from clanker.errors import ClankerError
from clanker.system.disk import is_disk_full
from clanker.system.processes import (
    STOP_EXIT_CODES,
    exit_at_once,
    on_stop_signals,
    stop_with_parent,
)

COMMANDS = (
    "launch",
    "prep",
    "train",
    "demo",
    "plan",
    "inspect",
    "sweep",
    "runs",
    "status",
    "report",
    "eval",
    "sample",
    "chat",
    "serve",
    "export",
    "pull",
    "push",
)
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
# A laptop that drives Modal may have click 8.1, which has no such error.
_HELP_ERROR: Any = getattr(click.exceptions, "NoArgsIsHelpError", ())


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            raise unknown_command(cmd_name, COMMANDS)
        return _load(cmd_name)


def _load(name: str) -> click.Command:
    return importlib.import_module(f"clanker.cli.{name}").command


def main(name: str | None = None, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `clanker`, or the one subcommand that an entry script stands for."""
    set_up_streams()
    stop_with_parent()
    if name is None:
        group = _LazyGroup("clanker", help="Train a diffusion language model on a small budget.")
        command: click.Command = click.version_option(__version__, prog_name="clanker")(group)
    else:
        command = _load(name)
    with on_stop_signals(exit_at_once):  # until a session takes over, with something to save
        code = explain_errors(lambda: command.main(arguments, standalone_mode=False, **_SETTINGS))
    sys.exit(code)


def set_up_streams() -> None:
    fill_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log_to_stderr()


def explain_errors(action: Callable[[], int | None]) -> int:
    """Run `action` and return its exit code. An error that we can explain becomes one message."""
    try:
        return action() or 0
    except _HELP_ERROR as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _report(explain_usage(error), error.exit_code)
    except ClankerError as error:
        return _report(str(error), error.exit_code)
    except (KeyboardInterrupt, click.Abort):
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.filename is None and is_disk_full(error):
            return _report("The disk is full. Free some space, and run the command again.", 1)
        if error.filename is None:
            raise
        return _report(f"{error.filename}: {error.strerror}.", 1)


def _report(message: str, exit_code: int) -> int:
    label = "" if exit_code in (0, *STOP_EXIT_CODES) else "Error: "
    print(label + printable(redact(message)), file=sys.stderr)
    return exit_code
