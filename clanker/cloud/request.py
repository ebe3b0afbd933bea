"""A request for one session, and what the machines for it are and cost."""

import uuid
from dataclasses import dataclass, field, replace

from clanker.devices.gpu_specs import DEFAULT_GPU
from clanker.launch.checks import run_name
from clanker.launch.options import LaunchOptions
from clanker.options import parse_arguments
from clanker.planning.modal_hardware import Hardware
from clanker.run_folder.records import MirrorTarget, RunRecord

BACKSTOP_SECONDS = 900  # past the deadline, for a last save and upload that overrun
DAY_SECONDS = 86_400
SMOKE_FLAG = "--smoke"


def new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class ModalRequest:
    """It travels as a table. `arguments` are what the user gave, with paths on the volumes."""

    arguments: tuple[str, ...]
    hours: float
    run: str | None = None  # None while a mirror has yet to name it
    gpu: str = DEFAULT_GPU
    max_dollars: float | None = None
    secret: str | None = None
    trains: bool = True  # False for prep alone
    scheduled: bool = False
    id: str = field(default_factory=new_id)

    @property
    def hardware(self) -> Hardware:
        return Hardware.with_gpu(self.gpu)

    @property
    def is_smoke(self) -> bool:
        return SMOKE_FLAG in self.arguments

    @property
    def options(self) -> LaunchOptions:
        arguments = [argument for argument in self.arguments if argument != SMOKE_FLAG]
        return parse_arguments(LaunchOptions, arguments)

    def mirror(self, stored: RunRecord | None) -> MirrorTarget | None:
        return self.options.train.mirror.target(stored.mirror if stored else None)

    def named(self) -> "ModalRequest":
        """With its run's name, which may take a look at the mirror."""
        return self if self.run else replace(self, run=run_name(self.options))
