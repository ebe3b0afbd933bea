"""`clanker report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.console.log import printable
from clanker.options import PATH, option
from clanker.run_control.ancestry import ancestry_of
from clanker.run_control.reader import find_run
from clanker.run_folder.lookup import RUNS_ROOT, find_path, is_hub_id, runs_in
from clanker.run_folder.run import run_name_from, shortened
from clanker.sweeps.ranking import verdict


@dataclass(frozen=True)
class ReportOptions:
    out: Path | None = option(
        "The page to write.", PATH, if_unset="report.html in the run; for several, beside them"
    )


@command_of(
    ReportOptions, arguments="RUN...", example="clanker report checkpoints/08b checkpoints/base"
)
def command(names: tuple[str, ...], options: ReportOptions) -> None:
    """Write one HTML page with the curves, speed, cost and samples of one or more runs."""
    from clanker.monitoring.report import write_report

    if len(names) == 1 and not options.out and (page := _sweep_report(names[0])):
        print(printable(f"The sweep's report is in {page}."))
        return
    pilots = _pilots(names[0]) if len(names) == 1 else []
    views = [find_run(name).view() for name in pilots or names]
    root = RUNS_ROOT if is_hub_id(names[0]) else find_path(names[0]).absolute().parent
    out = options.out or _default_page(names)
    write_report(views, verdict(views), out, [ancestry_of(view, root) for view in views])
    print(printable(f"The report is in {out}."))


def _sweep_report(name: str) -> Path | None:
    """A sweep has no folder. It keeps its report current beside its pilots, or on Modal here."""
    if find_path(name).exists():
        return None
    pages = (Path(f"{name}.html").expanduser(), RUNS_ROOT / f"{name}.html")
    return next(filter(Path.is_file, pages), None)


def _pilots(name: str) -> list[str]:
    if (page := _sweep_report(name)) is None:
        return []
    runs = (run for run in runs_in(page.parent) if run.startswith(f"{page.stem}-"))
    return [str(page.parent / run) for run in runs]


def _default_page(names: Sequence[str]) -> Path:
    """Several runs get a page of their own, which replaces no single run's."""
    first = None if is_hub_id(names[0]) else find_path(names[0])
    if len(names) == 1:
        return (first or Path()) / "report.html"
    joined = shortened("+".join(run_name_from(Path(name)) for name in names), 120)
    return (first.parent if first else Path()) / f"{joined}.html"
