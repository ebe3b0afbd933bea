"""`clanker status`."""

import dataclasses
import time
from dataclasses import dataclass

import click

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.log import printable
from clanker.options import flag
from clanker.runs.status import Status, describe, read_status
from clanker.storage.places import find_run
from clanker.storage.run import RunFolder

_FOLDER_SECONDS = 2.0
_MIRROR_SECONDS = 60.0


@dataclass(frozen=True)
class StatusOptions:
    watch: bool | None = flag("Keep showing it, until the run is finished.")


@command_of(StatusOptions, OutputOptions, arguments="RUN", example="clanker status checkpoints/08b")
def command(run: str, options: StatusOptions, output: OutputOptions) -> None:
    """Show where a run stands. RUN is its folder, its name under checkpoints/, or its mirror."""
    place, shown = find_run(run), None
    while True:
        status = read_status(place) if isinstance(place, RunFolder) else _of_mirror(place)
        if status != shown:
            if options.watch and not output.json:
                click.clear()
            print_status(shown := status, output)
        if not options.watch or status.state == "finished":
            return
        time.sleep(_FOLDER_SECONDS if isinstance(place, RunFolder) else _MIRROR_SECONDS)


def print_status(status: Status, output: OutputOptions) -> None:
    if output.json:
        print_json(dataclasses.asdict(status))
    else:
        print(printable(describe(status)), flush=True)


def _of_mirror(repo: str) -> Status:
    from clanker.mirror.fetching import read_mirror
    from clanker.runs.status import status_of

    newest, events, _ = read_mirror(repo)
    status = status_of(newest.run, newest, events, running=False)
    if status.state == "finished":
        return status
    note = "A mirror shows its last upload, and cannot tell whether a session is running."
    return dataclasses.replace(status, warnings=(*status.warnings, note))
