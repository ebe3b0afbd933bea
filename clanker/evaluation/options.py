"""The options of `clanker eval`."""

from dataclasses import dataclass
from pathlib import Path

from clanker.errors import UsageError
from clanker.options import COUNT, PATH, Lines, WholeNumber, flag, flag_name, option

DEFAULT_TOKENS = 2**20
DEFAULT_SAMPLES = 16
_EXCLUSIVE = (
    ("data_dir", "text", "prompt_file"),
    ("text", "speed"),
    ("lengths", "tasks", "judge", "speed"),
    ("against", "lengths", "judge", "speed"),
)
_PART_OF = {
    "plot": "lengths",
    "task_dir": "tasks",
    "prompt_file": "speed",
    "shots": "tasks",
    "chat": "tasks",
    "samples": "judge",
}


@dataclass(frozen=True)
class EvalOptions:
    data_dir: Path | None = option(
        "Score this data's validation split.", PATH, if_unset="the run's"
    )
    text: str | None = option(
        "Score these files instead, in any form that prep reads.", metavar="SRC"
    )
    text_field: tuple[str, ...] | None = option(
        "The field or column of --text or --prompt-file. Repeatable.",
        Lines(),
        if_unset="as prep finds it",
        multiple=True,
        metavar="F",
    )
    seq_len: int | None = option("The context, in tokens.", COUNT, if_unset="the model's")
    max_tokens: int = option("Maximum tokens to score.", COUNT, default=DEFAULT_TOKENS)
    against: str | None = option(
        "Compare with this model, on the same masks or tasks.", metavar="MODEL"
    )
    lengths: str | None = option(
        "Score by context length instead, with pass-key retrieval.", metavar="N,N,..."
    )
    plot: Path | None = option("With --lengths, write a page with a plot and a heat map.", PATH)
    tasks: str | None = option(
        "Run these lm-evaluation-harness tasks instead. `default` suits small models.",
        metavar="A,B,...",
    )
    task_dir: Path | None = option("A folder of your own task files.", PATH)
    limit: int | None = option(
        "Maximum examples of a task, or prompts to time.", COUNT, if_unset="all"
    )
    shots: int | None = option("Examples in a task's prompt.", WholeNumber(0), if_unset="its own")
    chat: bool | None = flag("Put the tasks' prompts in the model's chat template.")
    judge: str | None = option(
        "Measure the perplexity of samples under this model instead.", metavar="HUB_ID"
    )
    samples: int | None = option("Samples to judge.", COUNT, if_unset=str(DEFAULT_SAMPLES))
    speed: bool | None = flag("Time decoding with drafts against plain decoding instead.")
    prompt_file: str | None = option(
        "The prompts to time: JSONL or CSV with a prompt a record.",
        if_unset="some of the validation split's",
        metavar="FILE",
    )

    def check(self) -> None:
        for names in _EXCLUSIVE:
            if len(chosen := [flag_name(name) for name in names if getattr(self, name)]) > 1:
                raise UsageError(f"{' and '.join(chosen)} exclude each other. Give one.")
        for name, needed in _PART_OF.items():
            if getattr(self, name) is not None and not getattr(self, needed):
                raise UsageError(f"{flag_name(name)} needs {flag_name(needed)}.")
        if self.limit is not None and not (self.tasks or self.speed):
            raise UsageError("--limit needs --tasks or --speed.")
        if self.plot and not self.plot.parent.is_dir():
            raise UsageError(f"--plot: there is no folder {self.plot.parent}.")
        self.rising_lengths()

    def rising_lengths(self) -> list[int]:
        words = (self.lengths or "").replace(",", " ").split()
        if not all(word.isdecimal() and int(word) for word in words):
            raise UsageError(f"--lengths takes whole numbers like 256,4096, not {self.lengths}.")
        return sorted(set(map(int, words)))
