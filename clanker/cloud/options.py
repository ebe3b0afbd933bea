"""The options that only `modal run modal_app.py` has."""

from dataclasses import dataclass
from pathlib import Path

from clanker.devices.gpu_specs import DEFAULT_GPU
from clanker.options import COUNT, PATH, POSITIVE, WholeNumber, flag, option
from clanker.sizes import DEFAULT_SIZE


@dataclass(frozen=True)
class CloudOptions:
    gpu: str = option("The card; H100:8 trains on eight.", default=DEFAULT_GPU)
    max_dollars: float | None = option(
        "The spending limit of the whole run, over all its sessions. Remembered.", POSITIVE
    )
    secret: str | None = option(
        "A Modal secret that holds HF_TOKEN, and WANDB_API_KEY if need be.",
        if_unset="this machine's",
        metavar="NAME",
    )


@dataclass(frozen=True)
class SmokeOptions:
    smoke: bool | None = flag("The same as the verb `smoke`.")


@dataclass(frozen=True)
class ChainOptions:
    cron: str | None = option("Start sessions only at these times, such as '0 22 * * *'.")
    timezone: str = option("The time zone of --cron.", default="UTC")
    list: bool | None = flag("Show the chains.")
    pause: bool | None = flag("Start no further session of this run.")
    resume: bool | None = flag("Go on with a chain that was paused or has ended.")


@dataclass(frozen=True)
class WhichRun:
    run: str | None = option("The run's name.", if_unset="its size", metavar="NAME")
    size: str = option("The run's size, if that is its name.", default=DEFAULT_SIZE)


@dataclass(frozen=True)
class TailOptions:
    tail: int = option("Lines of the log to show.", COUNT, default=10)


@dataclass(frozen=True)
class StopOptions:
    wait: int = option(
        "Seconds that the trainer has to save, before it is ended by force.",
        WholeNumber(min=0),
        default=120,
    )


@dataclass(frozen=True)
class DownloadOptions:
    out: Path | None = option("The folder to make.", PATH, if_unset="RUN-weights; checkpoints/RUN")
    step: int | None = option("Which checkpoint.", COUNT, if_unset="the newest")
    whole: bool | None = flag("Get a run to resume, and not only its weights.")


@dataclass(frozen=True)
class ToolOptions:
    gpu: str = option("The card to run the model on.", default="L4")
    secret: str | None = option("A Modal secret that holds HF_TOKEN.", metavar="NAME")


@dataclass(frozen=True)
class SecretOptions:
    secret: str | None = option("A Modal secret that holds HF_TOKEN.", metavar="NAME")


@dataclass(frozen=True)
class IdleOptions:
    idle_seconds: int = option(
        "How long the GPU waits for another request, before it stops.",
        WholeNumber(2, 1200),
        default=60,
    )
