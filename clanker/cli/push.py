"""`clanker push`."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.errors import ClankerError, UsageError
from clanker.hub_mirror.options import MirrorOptions
from clanker.run_folder.lookup import find_path
from clanker.run_folder.run import RunFolder


@command_of(
    MirrorOptions, arguments="RUN", example="clanker push checkpoints/08b --hf-repo you/name"
)
def command(run: str, options: MirrorOptions) -> None:
    """Upload a run's newest checkpoint to its mirror, and publish its weights there."""
    from clanker.hub_mirror.history import open_history
    from clanker.hub_mirror.uploader import Uploader

    folder = RunFolder(find_path(run))
    if not folder.checkpoints():
        raise UsageError(f"{run} is not a run with a checkpoint.")
    if options.prefer == "mirror":
        raise UsageError(
            "push uploads the local copy. To keep the mirror's, train with --prefer mirror."
        )
    with folder.lock():
        with open_history(folder, options) as history:
            record, checkpoint = history.record, folder.newest_good()
            if record is None or (target := history.target_for(record)) is None:
                raise UsageError(f"{run} has no mirror. Name one with --hf-repo you/name.")
            if checkpoint is None:
                raise UsageError(f"No checkpoint of {run} is intact.")
            if history.newest and history.newest.id != folder.checkpoints()[0].record.id:
                print(
                    f"The mirror is ahead, at step {history.newest.counters.step}: nothing to send."
                )
                return
        if (stored := replace(record, mirror=target)) != folder.record():
            with suppress(OSError):  # on a full disk, the upload matters all the more
                folder.write_record(stored)
        uploader = Uploader(
            folder, target, Path(record.data_dir), superseded=history.superseded, show_bars=True
        )
        with closing(uploader):
            uploader.offer(checkpoint)
            if problem := uploader.finish():
                raise ClankerError(str(problem))
    print(f"Step {checkpoint.step} is in {target.repo}.")
