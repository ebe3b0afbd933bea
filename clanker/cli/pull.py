"""`clanker pull`."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.console.log import printable
from clanker.options import COUNT, PATH, flag, option


@dataclass(frozen=True)
class PullOptions:
    out: Path = option("The folder to make, or to bring up to date.", PATH, required=True)
    step: int | None = option("Which checkpoint.", COUNT, if_unset="the newest")
    weights_only: bool | None = flag(
        "Get a model to use, not a run to resume. --step may then name best or finished weights."
    )


@command_of(PullOptions, arguments="REPO", example="clanker pull you/name --out checkpoints/08b")
def command(repo: str, options: PullOptions) -> None:
    """Download a checkpoint from a mirror."""
    from clanker.hub_mirror.connection import Connection
    from clanker.hub_mirror.fetching import fetch_best, fetch_finished, read_packed_metrics
    from clanker.hub_mirror.layout import kept_prefix, snapshot_for_reading, state_path
    from clanker.hub_mirror.options import MirrorOptions
    from clanker.run_folder.receiving import choose_step, receive_run, receive_weights
    from clanker.run_folder.run import RunFolder

    MirrorOptions(repo).check()
    with closing(Connection(repo)) as connection:
        snapshot = snapshot_for_reading(connection)
        kept = snapshot.kept if options.weights_only else []
        record = choose_step([*snapshot.checkpoints, *kept], options.step)
        prefix = kept_prefix(record) if record in kept else state_path(record.id, "")
        download = snapshot.state.downloader(prefix)
        if options.weights_only:
            checkpoint = receive_weights(record, options.out, download)
        else:
            metrics = read_packed_metrics(snapshot.state, record)
            checkpoint = receive_run(record, options.out, download, metrics)
            with (folder := RunFolder(options.out)).lock():
                fetch_best(snapshot, folder)
                fetch_finished(snapshot, folder)
    print(printable(f"Step {checkpoint.step} is in {checkpoint.path}."))
