"""`clanker runs`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.errors import ClankerError
from clanker.log import log, printable
from clanker.options import PATH, option
from clanker.runs.listing import describe_runs
from clanker.runs.view import RunView
from clanker.storage.places import RUNS_ROOT
from clanker.storage.run import RUN_FILE, RunFolder


@dataclass(frozen=True)
class RunsOptions:
    runs_root: Path = option("The folder of runs.", PATH, default=RUNS_ROOT)


@command_of(RunsOptions, OutputOptions, example="clanker runs")
def command(options: RunsOptions, output: OutputOptions) -> None:
    """List the runs on this machine, with their state, score and cost."""
    root, views = options.runs_root, {}
    for path in sorted(root.glob(f"*/{RUN_FILE}")):
        try:
            views[path.parent.name] = RunView.of_folder(RunFolder(path.parent))
        except ClankerError as error:
            log.warning("%s cannot be read. %s", path.parent, error)
    if output.json:
        for name, view in views.items():
            extras = {"folder": str(root / name), "dollars": view.dollars}
            print_json({**dataclasses.asdict(view.status), **extras})
    else:
        print(printable(describe_runs(views) if views else f"There are no runs in {root}."))
