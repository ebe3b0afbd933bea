"""`clanker status`."""

import dataclasses
import time
from dataclasses import dataclass

import click

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import printable
from clanker.options import flag
from clanker.run_control.reader import MirrorReader, find_run
from clanker.run_control.status import describe

_FOLDER_SECONDS = 2.0
_MIRROR_SECONDS = 60.0


@dataclass(frozen=True)
class StatusOptions:
    watch: bool | None = flag("Keep showing it, until the run is finished.")


@command_of(StatusOptions, OutputOptions, arguments="RUN", example="clanker status checkpoints/08b")
def command(run: str, options: StatusOptions, output: OutputOptions) -> None:
    """Show where a run stands. RUN is its folder, its name under checkpoints/, or its mirror."""
    shown = None
    while True:
        reader = find_run(run)
        if (status := reader.status()) != shown:
            if output.json:
                print_json(dataclasses.asdict(status))
            else:
                if options.watch:
                    click.clear()
                print(printable(describe(status)), flush=True)
            shown = status
        if not options.watch or status.state == "finished":
            return
        time.sleep(_MIRROR_SECONDS if isinstance(reader, MirrorReader) else _FOLDER_SECONDS)
