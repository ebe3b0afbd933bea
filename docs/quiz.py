"""`python docs/quiz.py FOLDER` writes the speedrun's conversations, and a task to score them by.

They ask which module of Python's standard library has a function. The task's wording is in none of
the conversations.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

MODULES = ("shutil", "statistics", "base64", "secrets", "heapq", "textwrap")
FUNCTIONS_EACH = 8
OPENINGS = ("", "Hi. ", "Tell me: ", "I forget. ")
WORDINGS = ("Which module has {}?", "Where is {}?", "What do I import for {}?", "Who defines {}?")
TASK_WORDING = "Which module defines {}?"
ANSWER = "It is in {}."


def functions_of(name: str) -> list[str]:
    module = importlib.import_module(name)
    public = (each for each in module.__all__ if inspect.isroutine(getattr(module, each)))
    return list(public)[:FUNCTIONS_EACH]


def write_lines(path: Path, records: list[dict[str, object]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main(folder: Path) -> None:
    facts = [(function, module) for module in MODULES for function in functions_of(module)]
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(
        folder / "talks.jsonl",
        [
            {"prompt": opening + wording.format(function), "completion": ANSWER.format(module)}
            for opening in OPENINGS
            for wording in WORDINGS
            for function, module in facts
        ],
    )
    write_lines(
        folder / "questions.jsonl",
        [
            {"question": TASK_WORDING.format(function), "right": MODULES.index(module)}
            for function, module in facts
        ],
    )
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str((folder / "questions.jsonl").absolute())}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": [ANSWER.format(module) for module in MODULES],
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task, indent=1))  # JSON is YAML


if __name__ == "__main__":
    main(Path(sys.argv[1]))
