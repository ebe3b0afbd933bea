"""A sweep's pilots on this machine, each in a launcher of its own."""

import subprocess
import time
from dataclasses import dataclass, replace

from clanker.errors import ClankerError
from clanker.launch.launcher import launch_in_child
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.run_control.reader import FolderReader
from clanker.run_control.spending import Balance
from clanker.run_control.view import RunView
from clanker.run_folder.run import RunFolder
from clanker.system.processes import STOP_EXIT_CODES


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
        folder = self._folder(name)
        return FolderReader(folder).view() if folder.record() else None

    def has_limit(self, name: str) -> bool:
        record = self._folder(name).record()
        return record is not None and record.max_dollars is not None

    def can_afford(self, options: LaunchOptions, balance: Balance) -> bool:
        price = options.train.session.dollars_per_hour
        if price is None:
            return False
        return balance.can_afford(price, balance.within_limit(price, self.deadline - time.time()))

    def train(self, options: LaunchOptions, max_dollars: float | None) -> None:
        machine, signals = replace(self.machine, max_dollars=max_dollars), list[int]()
        # Its closing advice is for a run on its own, so it is not shown.
        code = launch_in_child(options, machine, self.deadline, signals.append, subprocess.DEVNULL)
        if code or signals:
            raise PilotEndedError(str(options.run), code or 128 + signals[0])

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self.machine.runs_root / name)
