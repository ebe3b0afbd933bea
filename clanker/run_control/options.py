"""The options of a training session, shared by `clanker train` and the launchers."""

from dataclasses import dataclass, field

import click

from clanker.hub_mirror.options import MirrorOptions
from clanker.options import COUNT, POSITIVE, WholeNumber, flag, option
from clanker.recipe.options import DEFAULT_HOURS, BudgetOptions, RecipeOptions

_STALL_MINUTES = 2.0
_COMPILED_STALL_MINUTES = 10.0  # a step may have to compile again


@dataclass(frozen=True)
class SessionOptions:
    """How this session runs. None of it changes what is learned."""

    HEADING = "This session"

    hours: float = option(
        "This session's time box, from the command's start to the end of the last save and upload. "
        "A slow upload may overrun it by two minutes.",
        POSITIVE,
        default=DEFAULT_HOURS,
    )
    stop_at_step: int | None = option("Save and stop once this many steps are done.", COUNT)
    device: str | None = option(
        "Where to train. xla is whatever devices JAX finds.",
        click.Choice(["cuda", "cpu", "tpu", "xla"]),
        if_unset="a TPU or cuda; tiny also takes a CPU",
    )
    precision: str | None = option(
        "The type of the matrix products. Weights stay in fp32.",
        click.Choice(["bf16", "fp16", "fp32"]),
        if_unset="what suits the device",
    )
    micro_batch: int | None = option(
        "Rows per forward pass on each GPU.", COUNT, if_unset="the most that fit"
    )
    compile: str | None = option(
        "Compile the blocks.", click.Choice(["on", "off"]), if_unset="on for a GPU"
    )
    recompute: bool | None = flag("Always use activation checkpointing, to save memory.")
    ckpt_every: int = option("Steps between checkpoints.", COUNT, default=250)
    ckpt_minutes: float = option("Maximum minutes between checkpoints.", POSITIVE, default=20)
    val_every: int = option(
        "Steps between validations; 0 for none.", WholeNumber(min=0), default=250
    )
    stall_minutes: float | None = option(
        "A step that takes this long, and 20 times as long as usual, ends the session.",
        POSITIVE,
        if_unset=f"{_STALL_MINUTES:g}; {_COMPILED_STALL_MINUTES:g} when compiled",
    )
    log_every: int = option("Steps between progress lines.", COUNT, default=10)
    tracker: tuple[str, ...] | None = option(
        "Also chart the run there. Repeatable; each is an extra to install.",
        click.Choice(["tensorboard", "wandb"]),
        multiple=True,
    )
    dollars_per_hour: float | None = option(
        "What this machine costs, for the plan, the report and --max-dollars.",
        POSITIVE,
        if_unset="Modal's price",
    )
    # For launchers, whose time box began before this process did: its end, in Unix seconds.
    deadline: float | None = option("", float, hidden=True)

    def ends_at(self, started: float) -> float:
        return self.deadline or started + self.hours * 3600

    def stall_seconds(self, compiled: bool = False) -> float:
        default = _COMPILED_STALL_MINUTES if compiled else _STALL_MINUTES
        return 60 * (self.stall_minutes or default)


@dataclass(frozen=True)
class TrainOptions:
    recipe: RecipeOptions = field(default_factory=RecipeOptions)
    budget: BudgetOptions = field(default_factory=BudgetOptions)
    session: SessionOptions = field(default_factory=SessionOptions)
    mirror: MirrorOptions = field(default_factory=MirrorOptions)
