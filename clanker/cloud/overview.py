"""The verb `list`: every run on the volume, in a line each."""

from concurrent.futures import ThreadPoolExecutor

from clanker.cli.subcommand import print_json
from clanker.cloud import chains
from clanker.cloud.laptop import Laptop
from clanker.cloud.ledger import BILLS
from clanker.console.log import printable
from clanker.errors import UsageError
from clanker.run_control.listing import Row, format_rows, status_row
from clanker.serialization.tables import Table

_READERS = 4


def print_runs(laptop: Laptop, as_json: bool) -> None:
    """A run that has only cost money so far, or only has a chain, is listed too."""
    files = laptop.services.runs
    names = {*files.names("/"), *files.names(BILLS), *chains.enrolled_runs(laptop.services)}
    visible = sorted(name for name in names if not name.startswith("."))
    with ThreadPoolExecutor(_READERS) as pool:
        listed = list(pool.map(lambda name: _summarize(laptop, name), visible))
    if as_json:
        for summary, _ in listed:
            print_json(summary)
    elif listed:
        rows, dollars = [row for _, row in listed], sum(summary["dollars"] for summary, _ in listed)
        print(printable(format_rows(rows, "Run", "State", "Step", "Progress", "Cost", "Chain")))
        print(f"In all, about ${dollars:,.2f} at list prices.")
    else:
        print("There are no runs on the volume.")


def _summarize(laptop: Laptop, name: str) -> tuple[Table, Row]:
    """Its fields for --json, and its line. No metrics are read, since they can be large."""
    run, status = laptop.run(name), None
    state, account = "preparing" if run.is_running else "not started", run.account()
    if run.exists():
        try:
            status = run.status(events=())
            state = status.state
        except UsageError:  # `status` names the cause
            state = "unreadable"
    chain = chains.read_chain(laptop.services, name)
    chain_state = chains.state_of(laptop.services, name, chain) if chain else None
    summary = {
        "name": name,
        "state": state,
        "step": status.step if status else 0,
        "progress": status.progress if status else 0.0,
        "dollars": account.spent,
        "max_dollars": account.limit,
        "chain": chain_state,
    }
    cost = f"${account.spent:,.2f}" + (f" of ${account.limit:,.2f}" if account.limit else "")
    row = {"Run": name, "State": state, "Cost": cost, "Chain": chain_state or ""}
    return summary, (status_row(status) if status else {}) | row
