"""`clanker runs`."""

from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import log, printable
from clanker.errors import ClankerError
from clanker.options import PATH, option
from clanker.run_control.listing import describe_runs
from clanker.run_control.reader import FolderReader
from clanker.run_folder.lookup import RUNS_ROOT, runs_in
from clanker.run_folder.run import RunFolder


@dataclass(frozen=True)
class RunsOptions:
    runs_root: Path = option("The folder of runs.", PATH, default=RUNS_ROOT)


@command_of(RunsOptions, OutputOptions, example="clanker runs")
def command(options: RunsOptions, output: OutputOptions) -> None:
    """List the runs on this machine, with their state, score and cost."""
    root, views = options.runs_root, {}
    for name in runs_in(root):
        try:
            views[name] = FolderReader(RunFolder(root / name)).view()
        except ClankerError as error:
            log.warning("%s cannot be read. %s", root / name, error)
    if output.json:
        for name, view in views.items():
            print_json({**view.as_table(), "folder": str(root / name)})
    else:
        print(printable(describe_runs(views) if views else f"There are no runs in {root}."))
