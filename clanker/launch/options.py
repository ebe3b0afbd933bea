"""The options of a launcher: those of prep and train, and where runs and data are kept."""

from dataclasses import dataclass, field
from pathlib import Path

from clanker.data.options import PrepOptions, WorkerOptions
from clanker.errors import UsageError
from clanker.options import COUNT, PATH, POSITIVE, flag, option
from clanker.run_control.options import TrainOptions
from clanker.run_folder.lookup import RUNS_ROOT

MAIN_OPTIONS = "run size init_from recipe source budget_hours hours hf_repo"


@dataclass(frozen=True)
class LaunchOptions:
    """What `a100_train.py` and `modal_app.py` both take."""

    run: str | None = option(
        "The run's name. Choose another to start over.", if_unset="its size", metavar="NAME"
    )
    train: TrainOptions = field(default_factory=TrainOptions)
    prep: PrepOptions = field(default_factory=PrepOptions)
    workers: WorkerOptions = field(default_factory=WorkerOptions)


@dataclass(frozen=True)
class MachineOptions:
    """The options that only `a100_train.py` has."""

    HEADING = "This machine"

    data_root: Path = option("The folder of data folders.", PATH, default=Path("data"))
    runs_root: Path = option("The folder of runs.", PATH, default=RUNS_ROOT)
    ranks: int | None = option("Training processes.", COUNT, if_unset="one per visible GPU")
    prepare_only: bool | None = flag("Get the run and its data ready, and do not train.")
    smoke: bool | None = flag(
        "Try a few real steps, a save, a load and the mirror. The run is untouched."
    )
    # For a launcher that prepares on one machine and trains on another: that one's card.
    plan_for: str | None = option("", hidden=True)
    chain: bool | None = flag("Run sessions until the budget is spent, restarting after a crash.")
    max_dollars: float | None = option(
        "The spending limit of the whole run, at --dollars-per-hour. Remembered.", POSITIVE
    )
    on_exit: str | None = option(
        "A shell command to run after the last session, such as one that stops this machine.",
        metavar="COMMAND",
        hide_input=True,
    )

    def require_price(self, options: LaunchOptions) -> None:
        if self.max_dollars and not options.train.session.dollars_per_hour:
            raise UsageError("--max-dollars needs this machine's price: add --dollars-per-hour.")
