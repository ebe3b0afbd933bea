"""Which checkpoints are kept, on disk and in the mirror, and how much room that takes."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from clanker.console.log import format_bytes, log
from clanker.errors import DamagedError
from clanker.run_folder.checkpoint import Checkpoint, remove_checkpoint
from clanker.run_folder.records import CheckpointRecord, newest_first
from clanker.run_folder.run import RunFolder
from clanker.system.disk import free_bytes, require_space

_KEPT = 2
_SMALL_FILES_BYTES = 20e6


def records_to_keep(
    records: Iterable[CheckpointRecord],
    count: int = _KEPT,
    is_intact: Callable[[CheckpointRecord], bool] = lambda record: True,
) -> list[CheckpointRecord]:
    """The `count` newest good checkpoints and the one before the decay, newest first.

    A suspect checkpoint is kept while it is the newest, and displaces no good one.
    """
    kept: list[CheckpointRecord] = []
    for record in (ordered := newest_first(records)):
        newest = ordered[0]
        good = sum(not other.is_suspect for other in kept)
        is_recent = not kept or (good < count and not record.is_suspect)
        first_pre_decay = record.pre_decay and not any(other.pre_decay for other in kept)
        past_the_newest = record.counters.step > newest.counters.step  # after a raised budget
        abandoned = past_the_newest or newest.has_rolled_back(record)
        if (is_recent or first_pre_decay) and not abandoned and is_intact(record):
            kept.append(record)
    return kept


def check_room(
    folder: RunFolder, state_bytes: float, weights_bytes: float, other_bytes: float, mirrored: bool
) -> bool:
    """Refuse a disk that the run will fill. True if it only fits with the mirror's help.

    `other_bytes` are about to be written to the same disk.
    """
    held = sum(c.size_bytes for kind in ("step", "best") for c in folder.checkpoints(kind))
    beside = weights_bytes + other_bytes + _SMALL_FILES_BYTES - held
    full = (_KEPT + 2) * state_bytes + beside  # and the pre-decay one, and the one being written
    low_disk = 2 * state_bytes + beside
    if mirrored and free_bytes(folder.path) < full:
        require_space(folder.path, low_disk, "The run", "Free some, or use another disk.")
        log.warning("The disk is small, so older checkpoints are kept in the mirror only.")
        return True
    advice = f"Free some. With --hf-repo, {format_bytes(low_disk)} would do."
    require_space(folder.path, full, "The run", advice)
    return False


@dataclass
class Pruner:
    folder: RunFolder
    verified: set[str]  # ids of checkpoints known to be good

    def prune(self, pinned: Collection[str], in_mirror: Collection[str], kept: int = _KEPT) -> None:
        """Remove what is neither to be kept nor `pinned` by an upload.

        Apart from the newest, a checkpoint that is `in_mirror` need not stay on disk.
        """
        held = {checkpoint.record.id: checkpoint for checkpoint in self.folder.checkpoints()}
        records = (checkpoint.record for checkpoint in held.values())
        wanted = records_to_keep(records, kept, lambda record: self._is_intact(held[record.id]))
        if not wanted:
            return
        staying = {wanted[0].id, *pinned} | {r.id for r in wanted if r.id not in in_mirror}
        for path in set(self.folder.folders()) - {held[id].path for id in staying & held.keys()}:
            self.folder.keep_if_finished(path)
            remove_checkpoint(path)

    def _is_intact(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.record.id not in self.verified:
            try:
                checkpoint.verify()
            except DamagedError:
                return False
            self.verified.add(checkpoint.record.id)
        return True
