"""`clanker report`."""

from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.log import printable
from clanker.options import PATH, option
from clanker.runs.status import status_of
from clanker.runs.view import RunView
from clanker.storage.costs import dollars_spent
from clanker.storage.places import find_run
from clanker.storage.run import RunFolder
from clanker.sweeps.ranking import verdict


@dataclass(frozen=True)
class ReportOptions:
    out: Path | None = option("The page to write.", PATH, if_unset="report.html in the first run")


@command_of(
    ReportOptions, arguments="RUN...", example="clanker report checkpoints/08b checkpoints/base"
)
def command(names: tuple[str, ...], options: ReportOptions) -> None:
    """Write one HTML page with the curves, speed, cost and samples of one or more runs."""
    from clanker.watching.report import write_report

    places = [find_run(name) for name in names]
    views = [
        RunView.of_folder(place) if isinstance(place, RunFolder) else _of_mirror(place)
        for place in places
    ]
    folder = places[0].path if isinstance(places[0], RunFolder) else Path()
    out = options.out or folder / "report.html"
    write_report(views, verdict(views), out)
    print(printable(f"The report is in {out}."))


def _of_mirror(repo: str) -> RunView:
    from clanker.mirror.fetching import read_mirror

    newest, events, recipe = read_mirror(repo)
    status = status_of(newest.run, newest, events, running=False)
    return RunView(status, events, recipe, dollars_spent(events), newest.run)
