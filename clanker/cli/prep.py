"""`clanker prep`."""

from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.console.log import log, printable
from clanker.data.options import PrepOptions, WorkerOptions
from clanker.options import PATH, option


@dataclass(frozen=True)
class Destination:
    out_dir: Path = option("The data folder to make.", PATH, required=True)


@command_of(
    Destination,
    PrepOptions,
    WorkerOptions,
    example="clanker prep --out-dir data/books --source books/ --vocab-size 8192",
)
def command(destination: Destination, options: PrepOptions, workers: WorkerOptions) -> None:
    """Turn text into a tokenizer and token shards. An interrupted prep resumes where it stopped."""
    from clanker.prep.prepare import PrepJob, prepare
    from clanker.prep.summary import describe, warn_if_short

    folder = prepare(destination.out_dir, PrepJob(options.with_defaults(), workers.workers))
    warn_if_short(folder, options.scale)
    print(printable(describe(folder)))
    log.info("Read it with `clanker inspect`, or train on it with `clanker train --data-dir`.")
