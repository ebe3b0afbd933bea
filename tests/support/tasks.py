"""A task of lm-evaluation-harness that needs no network."""

import json

from tests.support.runs import HOMES, exchange


def write_homes_task(folder):
    """Five questions, of which the last has a wrong answer marked as the right one."""
    (folder := folder / "tasks").mkdir()
    asked = [*zip(HOMES, range(4), strict=True), ("owl", 1)]
    rows = [{"question": exchange(name)[0]["content"], "right": right} for name, right in asked]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "homes",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": [exchange(name)[1]["content"] for name in HOMES],
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "homes.yaml").write_text(json.dumps(task))
    return folder
