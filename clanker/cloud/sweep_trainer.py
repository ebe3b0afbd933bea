"""A sweep's pilots on Modal: the laptop starts a session for each, one after another."""

from dataclasses import dataclass, replace

from clanker.cloud.laptop import Laptop
from clanker.cloud.options import CloudOptions
from clanker.launch.options import LaunchOptions
from clanker.planning.modal_hardware import Hardware
from clanker.run_control.spending import Balance
from clanker.run_control.view import RunView


@dataclass(frozen=True)
class ModalTrainer:
    laptop: Laptop
    cloud: CloudOptions

    def view(self, name: str) -> RunView | None:
        run = self.laptop.run(name)
        return run.view() if run.exists() else None

    def has_limit(self, name: str) -> bool:
        return self.laptop.run(name).account().limit is not None

    def can_afford(self, options: LaunchOptions, balance: Balance) -> bool:
        rate = self.laptop.services.dollars_per_hour(Hardware.with_gpu(self.cloud.gpu))
        return balance.can_afford(rate, options.train.session.hours * 3600)

    def train(self, options: LaunchOptions, max_dollars: float | None) -> None:
        self.laptop.session(options, replace(self.cloud, max_dollars=max_dollars))
