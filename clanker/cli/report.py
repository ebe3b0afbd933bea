"""`clanker report`."""

from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.console.log import printable
from clanker.options import PATH, option
from clanker.run_control.reader import find_run
from clanker.run_folder.lookup import find_path, is_hub_id
from clanker.sweeps.ranking import verdict


@dataclass(frozen=True)
class ReportOptions:
    out: Path | None = option("The page to write.", PATH, if_unset="report.html in the first run")


@command_of(
    ReportOptions, arguments="RUN...", example="clanker report checkpoints/08b checkpoints/base"
)
def command(names: tuple[str, ...], options: ReportOptions) -> None:
    """Write one HTML page with the curves, speed, cost and samples of one or more runs."""
    from clanker.monitoring.report import write_report

    views = [find_run(name).view() for name in names]
    folder = Path() if is_hub_id(names[0]) else find_path(names[0])
    out = options.out or folder / "report.html"
    write_report(views, verdict(views), out)
    print(printable(f"The report is in {out}."))
