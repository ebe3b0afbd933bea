"""The options of sampling, shared by the commands and the Python API."""

from dataclasses import dataclass

import click

from clanker.options import COUNT, FiniteRange, WholeNumber, flag, option
from clanker.recipe.objectives import STRATEGIES

DEFAULT_NEW_TOKENS = 128
DEFAULT_ANSWER_TOKENS = 512
DEFAULT_TEMPERATURE = 0.8
DEFAULT_TOP_P = 0.95
_OWN = "a parent's own in chat and serve"
_SHARE = FiniteRange(0, 1, min_open=True)


@dataclass(frozen=True)
class SamplingOptions:
    HEADING = "Decoding"

    strategy: str | None = option(
        "By diffusion: in random order, the most confident first, or all above --threshold. A "
        "block model also writes left to right, one token a pass or speculatively.",
        click.Choice(STRATEGIES),
        if_unset="ancestral; for a block model speculative, or causal on a CPU",
    )
    block_len: int | None = option(
        "Tokens that are denoised or drafted together.", COUNT, if_unset="32; a block model's own"
    )
    steps: int | None = option(
        "Maximum steps for a block, when decoding by diffusion.",
        COUNT,
        if_unset="one a token",
        envvar=["CLANKER_SAMPLE_STEPS", "CLANKER_STEPS"],  # the second is also a run's budget
        show_envvar=True,
    )
    threshold: float = option(
        "The confidence above which tokens are unmasked.", _SHARE, default=0.9
    )
    temperature: float | None = option(
        "0 takes the likeliest token.",
        FiniteRange(min=0),
        if_unset=f"{DEFAULT_TEMPERATURE}; {_OWN}",
    )
    top_k: int | None = option(
        "Draw from this many likeliest tokens.", COUNT, if_unset=f"all; {_OWN}"
    )
    top_p: float | None = option(
        "Draw from the likeliest tokens that make up this share.",
        _SHARE,
        if_unset=f"{DEFAULT_TOP_P}; {_OWN}",
    )
    seed: int | None = option(
        "Seed of the draws.", WholeNumber(0, 2**63 - 1), if_unset="0; random in chat and serve"
    )
    no_cache: bool | None = flag("Run the whole text at every step: exact, and slower.")


@dataclass(frozen=True)
class ParentOptions:
    parent: str | None = option(
        "Where an adapter's parent is: a folder or a Hub id. Its hash must match.",
        if_unset="where the adapter says",
        metavar="PLACE",
    )


@dataclass(frozen=True)
class DeviceOptions:
    device: str | None = option(
        "Where to run the model.", click.Choice(["cuda", "cpu"]), if_unset="cuda if there is one"
    )
    compile: str | None = option(
        "Compile the decoding pass, which starts later and runs faster.",
        click.Choice(["on", "off"]),
        if_unset="on for a GPU",
    )

    @property
    def compiled(self) -> bool | None:
        return None if self.compile is None else self.compile == "on"
