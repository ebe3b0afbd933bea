"""A sweep's pilots on this machine, each in a launcher of its own."""

from dataclasses import dataclass, replace

from clanker.errors import ClankerError
from clanker.launch.child import launch_in_child
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.processes import STOP_EXIT_CODES
from clanker.runs.view import RunView
from clanker.storage.places import RUNS_ROOT
from clanker.storage.run import RunFolder


class PilotEndedError(ClankerError):
    def __init__(self, name: str, exit_code: int) -> None:
        how = "was stopped" if exit_code in STOP_EXIT_CODES else "cannot go on: see above"
        super().__init__(f"The pilot {name} {how}.")
        self.exit_code = exit_code


@dataclass(frozen=True)
class LocalTrainer:
    machine: MachineOptions
    deadline: float  # of the whole sweep

    def view(self, name: str) -> RunView | None:
        folder = RunFolder((self.machine.runs_root or RUNS_ROOT) / name)
        return RunView.of_folder(folder) if folder.record() else None

    def train(self, options: LaunchOptions, max_dollars: float | None) -> None:
        machine, signals = replace(self.machine, max_dollars=max_dollars), list[int]()
        code = launch_in_child(options, machine, self.deadline, signals.append, stdout=2)
        if code or signals:
            raise PilotEndedError(str(options.run), code or 128 + signals[0])
