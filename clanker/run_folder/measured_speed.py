"""speed.json: for each set of weights, the newest result of `clanker eval --speed`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clanker.console.log import counted
from clanker.errors import UsageError
from clanker.serialization.manifest import write_file
from clanker.serialization.tables import from_table, to_table

SPEED_FILE = "speed.json"
_LEAST_GAIN = 1.05  # two timings of the same decoding differ by a few percent


@dataclass(frozen=True)
class Speed:
    """Greedy decoding with drafts, one prompt at a time, against the same decoding without."""

    drafts: int  # tokens that a round guesses. A block is one longer
    tokens_per_pass: float  # of the parent, the prompt's pass included
    speedup: float  # tokens a second, over those of plain decoding
    identical: bool  # whether every answer has the very tokens of the plain one
    hardware: str
    engine: str  # what decoded with drafts
    plain_engine: str
    plain_tokens_per_second: float
    prompts: int
    identical_prompts: int
    break_even: float  # what a round costs, in plain steps
    speedup_range: tuple[float, float]  # over the prompts

    @property
    def gains(self) -> bool:
        return self.speedup >= _LEAST_GAIN


def describe_speed(speed: Speed) -> str:
    plain = "" if speed.plain_engine == speed.engine else f" in {speed.plain_engine}"
    sameness = "all" if speed.identical else f"{speed.identical_prompts} of"
    return (
        f"{'Faster' if speed.gains else 'No gain'} on {speed.hardware}: with "
        f"{counted(speed.drafts, 'draft')} a round, {speed.engine} ran at {speed.speedup:.2f} "
        f"times the speed of plain decoding{plain} ({speed.plain_tokens_per_second:,.1f} "
        f"tokens/s), at {speed.tokens_per_pass:.2f} tokens a pass, where "
        f"{speed.break_even:.2f} break even. The greedy text was the same for "
        f"{sameness} {counted(speed.prompts, 'prompt')}, whose speed-ups ran from "
        f"{speed.speedup_range[0]:.2f} to {speed.speedup_range[1]:.2f}."
    )


def parse_speeds(content: bytes) -> dict[str, Speed]:
    """By the weights' hash. A damaged file holds none, since they can be measured again."""
    with suppress(ValueError, AttributeError, UsageError):
        tables = json.loads(content)
        return {digest: from_table(Speed, table, SPEED_FILE) for digest, table in tables.items()}
    return {}


def _read(folder: Path) -> dict[str, Speed]:
    with suppress(OSError):
        return parse_speeds((folder / SPEED_FILE).read_bytes())
    return {}


def read_speed(folder: Path, weights_sha256: str) -> Speed | None:
    return _read(folder).get(weights_sha256)


def record_speed(folder: Path, weights_sha256: str, speed: Speed) -> None:
    speeds = to_table({**_read(folder), weights_sha256: speed})
    write_file(folder / SPEED_FILE, json.dumps(speeds, indent=1).encode() + b"\n")
