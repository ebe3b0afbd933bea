"""When a chain of sessions stops, on a rented machine and on Modal. `spending.py` has the money."""

from dataclasses import dataclass

from clanker.run_control.reader import read_status
from clanker.run_folder.run import RunFolder

DIVERGED = "the run has diverged for good"
_FAILURE_LIMIT = 3


def reason_to_stop(folder: RunFolder, stop_at_step: int | None) -> str | None:
    """Why another session would have nothing to train. A damaged checkpoint does not count."""
    if not (checkpoints := folder.checkpoints()):
        return None
    if checkpoints[0].record.has_given_up:
        return DIVERGED
    status = read_status(folder)
    if status.state == "finished":
        return "the run is finished"
    if stop_at_step and status.step >= stop_at_step:
        return f"the run has reached --stop-at-step {stop_at_step}"
    return None


@dataclass(frozen=True)
class Streak:
    """Sessions in a row that saved nothing new, and prepared no more data."""

    saves: int = 0
    failures: int = 0
    prepared_bytes: int = 0

    def after_session(self, folder: RunFolder, prepared_bytes: int = 0) -> "Streak":
        saves = count_saves(folder)
        advanced = saves > self.saves or prepared_bytes > self.prepared_bytes
        failures = 0 if advanced else self.failures + 1
        return Streak(saves, failures, max(prepared_bytes, self.prepared_bytes))

    @property
    def reason_to_give_up(self) -> str | None:
        if self.failures < _FAILURE_LIMIT:
            return None
        return f"{_FAILURE_LIMIT} sessions in a row made no progress"


def count_saves(folder: RunFolder) -> int:
    return max((checkpoint.record.lineage.serial for checkpoint in folder.checkpoints()), default=0)
