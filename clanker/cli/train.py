"""`clanker train`."""

from dataclasses import dataclass
from pathlib import Path

from clanker import _STARTED
from clanker.cli.subcommand import command_of
from clanker.console.streams import protect_output
from clanker.options import PATH, option, to_arguments
from clanker.run_control.options import TrainOptions


@dataclass(frozen=True)
class Folders:
    data_dir: Path | None = option("What `clanker prep` made.", PATH, if_unset="the run's own")
    ckpt_dir: Path = option("The run's own folder.", PATH, required=True)


@command_of(
    Folders,
    TrainOptions,
    first="data_dir ckpt_dir size init_from recipe budget_hours steps hours",
    example="clanker train --data-dir data/books --ckpt-dir checkpoints/books --size tiny",
)
def command(folders: Folders, options: TrainOptions) -> int:
    """Train for one session on prepared data. The same command starts a run and continues it."""
    from clanker.run_control.given_data import request_for
    from clanker.training.command import detach_from_torchrun, train

    protect_output()
    deadline = options.session.ends_at(_STARTED)
    arguments = [*to_arguments(folders), *to_arguments(options)]
    detach_from_torchrun(arguments, deadline, options.session.stall_seconds())
    return train(request_for(options, folders.ckpt_dir, folders.data_dir, _STARTED))
