"""`eval --tasks`: lm-evaluation-harness's tasks, with each score's error and its chance level."""

import math
import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from clanker.console.log import format_table, log
from clanker.errors import ClankerError, UsageError, summary_of
from clanker.evaluation.default_tasks import published_rows, task_names
from clanker.evaluation.harness import DiffusionLM
from clanker.evaluation.options import EvalOptions
from clanker.inference.loaded_model import LoadedModel
from clanker.model_loading.files import open_model
from clanker.run_folder.run import RUN_FILE, RunFolder
from clanker.run_folder.task_scores import SHARES, TaskScore, record_scores
from clanker.serialization.tables import Table, to_table


@dataclass(frozen=True)
class TaskResult:
    metrics: Table  # all that the harness gives
    score: TaskScore | None  # the main one
    marks: Sequence[float]  # of each example, if the score is their mean


def evaluate_tasks(model: LoadedModel, options: EvalOptions) -> tuple[Table, str]:
    names = task_names(str(options.tasks))
    rival = open_model(options.against) if options.against else None  # it may be refused
    manager = _manager(names, options)
    ours, lines = _measure(model, names, manager, options)
    table = _as_table(ours)
    if rival is not None:
        rival.warn_if_interim()
        other = LoadedModel(rival, model.device.type)
        theirs, their_lines = _measure(other, names, manager, options)
        lines += ["", f"{options.against}:", *their_lines, "", "First minus second:"]
        table |= {"against": _as_table(theirs), "differences": {}}
        for task, result in ours.items():
            if result.score and (other_score := theirs[task].score):
                difference = result.score.value - other_score.value
                pairs = zip(result.marks, theirs[task].marks, strict=False)
                stderr = _stderr([first - second for first, second in pairs])
                table["differences"][task] = {"difference": difference, "stderr": stderr}
                error = "" if stderr is None else f" ± {result.score.shown(stderr)}"
                lines.append(f"{task}: {result.score.shown(difference, '+')}{error}")
    if rows := published_rows([result.score for result in ours.values() if result.score]):
        lines += ["", "Beside published scores:", format_table(rows, indent=2)]
    return table, "\n".join(lines)


def _manager(names: Sequence[str], options: EvalOptions) -> TaskManager:
    if options.task_dir and not options.task_dir.is_dir():
        raise UsageError(f"--task-dir: there is no folder {options.task_dir}.")
    folder = options.task_dir and str(options.task_dir)
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):  # indexing the harness's own takes long
        manager = TaskManager(include_path=folder)
    if unknown := sorted(set(names) - set(manager.all_tasks)):
        raise UsageError(f"The harness has no task {unknown[0]}. For your own, give --task-dir.")
    return manager


def _measure(
    model: LoadedModel, names: Sequence[str], manager: TaskManager, options: EvalOptions
) -> tuple[dict[str, TaskResult], list[str]]:
    """Each task is recorded as soon as it is done, so that a later failure does not lose it."""
    if options.chat:
        model.require_chat()
    results: dict[str, TaskResult] = {}
    made, run = model.files.provenance, RunFolder(model.files.folder.parent)
    record = run.record() if (run.path / RUN_FILE).exists() else None
    is_kept = bool(made and record and made.run_id == record.id and model.files.data_dir)
    for name in names:
        done = _run(model, name, manager, options)
        results |= done
        scores = [result.score for result in done.values() if result.score]
        if made and is_kept:
            try:
                record_scores(run, made.weights_sha256, scores[:1] if name in done else scores)
            except OSError as error:
                log.warning("The scores cannot be kept in %s: %s.", run.path, error.strerror)
                is_kept = False
    lines = []
    for task, result in results.items():
        metrics = ", ".join(f"{name} {value:.4g}" for name, value in result.metrics.items())
        main = result.score
        lines.append(f"{main.label}: {main.in_words}. [{metrics}]" if main else f"{task}: no score")
    return results, [*lines, f"They are kept with the run, in {run.path}."] if is_kept else lines


def _run(
    model: LoadedModel, name: str, manager: TaskManager, options: EvalOptions
) -> dict[str, TaskResult]:
    """A group comes first, and then its tasks."""
    try:
        with redirect_stdout(sys.stderr):
            output = simple_evaluate(
                DiffusionLM(model),
                tasks=[name],
                apply_chat_template=bool(options.chat),
                task_manager=manager,
                limit=options.limit,
                num_fewshot=options.shots,
                bootstrap_iters=0,
            )
    except OSError as error:
        raise ClankerError(f"The data of {name} cannot be read ({summary_of(error)}).") from None
    tasks = sorted(output["results"], key=lambda task: task != name)
    return {task: _result(output, task, bool(options.chat)) for task in tasks}


def _result(output: Table, task: str, chat: bool) -> TaskResult:
    numbers = {k: v for k, v in output["results"][task].items() if isinstance(v, float)}
    metrics = {key.removesuffix(",none"): value for key, value in numbers.items()}
    known = [key for share in SHARES for key in numbers if key.startswith(f"{share},")]
    if (key := next(iter([*known, *numbers]), None)) is None or not math.isfinite(numbers[key]):
        return TaskResult(metrics, None, ())
    metric, _, kept_by = key.partition(",")
    leaves = _leaves(output, task)
    samples = [s for leaf in leaves for s in output["samples"][leaf] if s["filter"] == kept_by]
    marks = [float(s[metric]) for s in samples if isinstance(s.get(metric), int | float)]
    if not marks or not math.isclose(statistics.fmean(marks), numbers[key], abs_tol=1e-9):
        marks = []
    chance = None
    if known and all(output["configs"][n]["output_type"] == "multiple_choice" for n in leaves):
        chance = statistics.fmean(1 / len(s["arguments"]) for s in samples)
    counts = [output["n-samples"][leaf] for leaf in leaves]
    score = TaskScore(
        task=task,
        metric=key.removesuffix(",none"),
        value=float(numbers[key]),
        examples=len(samples),
        stderr=_stderr(marks),
        chance=chance,
        shots=max(output["n-shot"].get(leaf) or 0 for leaf in leaves),
        chat=chat,
        is_partial=any(count["effective"] < count["original"] for count in counts),
    )
    return TaskResult(metrics, score, marks)


def _leaves(output: Table, task: str) -> list[str]:
    parts = output["group_subtasks"].get(task)
    return [leaf for part in parts for leaf in _leaves(output, part)] if parts else [task]


def _stderr(marks: Sequence[float]) -> float | None:
    return statistics.stdev(marks) / math.sqrt(len(marks)) if len(marks) > 1 else None


def _as_table(results: dict[str, TaskResult]) -> Table:
    return {
        "tasks": {task: result.metrics for task, result in results.items()},
        "scores": [to_table(result.score) for result in results.values() if result.score],
    }
