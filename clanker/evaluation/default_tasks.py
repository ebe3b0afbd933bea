"""`--tasks default`: tasks on which small models are above chance, and published scores on them.

GPT-2's are from lm-evaluation-harness. SmolLM2's are from its model cards, which used lighteval, so
they may differ from the harness's by a point or two.
"""

import statistics
from collections.abc import Sequence

from clanker.run_folder.task_scores import TaskScore

_MODELS = ("GPT-2, 124M", "SmolLM2-135M", "SmolLM2-360M")
# A row's tasks, whose mean it shows, and each model's score in percent, with no examples shown.
_PUBLISHED = {
    "HellaSwag": (("hellaswag",), (31.1, 42.1, 54.5)),
    "PIQA": (("piqa",), (62.5, 68.4, 71.7)),
    "ARC, mean of both": (("arc_easy", "arc_challenge"), (31.1, 43.9, 53.0)),
    "LAMBADA": (("lambada_openai",), (32.6, None, None)),
}


def task_names(text: str) -> list[str]:
    default = [task for tasks, _ in _PUBLISHED.values() for task in tasks]
    words = text.replace(",", " ").split()
    names = (name for word in words for name in (default if word.lower() == "default" else [word]))
    return list(dict.fromkeys(names))


def published_rows(scores: Sequence[TaskScore]) -> list[list[str]]:
    """A header, and a row for each published score that was measured here in the same way."""
    alike = {score.task: score for score in scores if score.label == score.task}
    rows = []
    for name, (tasks, published) in _PUBLISHED.items():
        if all(task in alike for task in tasks):
            ours = 100 * statistics.fmean(alike[task].value for task in tasks)
            chance = 100 * statistics.fmean(alike[task].chance or 0 for task in tasks)
            numbers = (ours, chance, *published)
            rows.append([name, *("" if each is None else f"{each:.1f}" for each in numbers)])
    return [["Task", "This model", "Chance", *_MODELS], *rows] if rows else []
