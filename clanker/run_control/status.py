"""Where a run stands, from its manifests and metrics alone."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from clanker.console.log import counted, format_duration
from clanker.devices.fallbacks import describe_fallbacks
from clanker.recipe.budget import in_words
from clanker.run_control.health import given_up_message
from clanker.run_folder.metrics import Event, of_kind
from clanker.run_folder.records import MOST_RETRIES, CheckpointRecord, RunRecord, is_finished

State = Literal["running", "paused", "finished", "failed"]

_STALL_SECONDS = 600.0
_WINDOW = 20
_DIVERGED_FACTOR = 1.25


@dataclass(frozen=True)
class Status:
    """`step` and what follows it are those of the newest checkpoint."""

    name: str
    state: State
    step: int
    tokens: int
    progress: float
    weights_sha256: str | None
    budget: str
    hours_charged: float
    objective: str | None
    last_step: int  # that was taken, be it saved or not
    loss: float | None
    tokens_per_second: float | None
    val_nelbo: float | None
    mirror: str | None
    failure: str | None
    warnings: tuple[str, ...]
    divergences: int = 0
    max_dollars: float | None = None  # on a rented machine; Modal keeps its own
    val_tokens_per_pass: float | None = None  # of a drafter


def status_of(
    run: RunRecord,
    newest: CheckpointRecord | None,
    events: Sequence[Event],
    running: bool,
    failure: str | None,
    damage: Sequence[str],
) -> Status:
    if damage and newest is None:
        failure = failure or damage[0]
    steps = of_kind(events, "step")
    last = steps[-1] if steps else {}
    scores = [e["val_nelbo"] for e in of_kind(events, "validation") if e.get("val_nelbo")]
    drafted = [each["val_tokens_per_pass"] for each in events if each.get("val_tokens_per_pass")]
    step = newest.counters.step if newest else 0
    finished = is_finished(newest, run.budget)
    warnings = [*damage, *_symptoms(steps, running and not finished)]
    if running and events and events[-1]["event"] == "session":
        warnings = [w for w in warnings if "stalled" not in w]
    if not running and not failure and last.get("step", 0) > step:
        warnings.append(f"The last session died at step {last['step']}. It goes on from {step}.")
    if newest and newest.has_given_up:
        failure = given_up_message(newest)
    for count, rollback in enumerate(newest.rollbacks if newest else (), start=1):
        rate = f", with 1/{2**count} of the learning rate" if count <= MOST_RETRIES else ""
        warnings.append(f"{rollback}{rate}.")
    if newest and newest.counters.skipped_steps:
        warnings.append(f"Skipped as not finite: {counted(newest.counters.skipped_steps, 'step')}.")
    warnings += describe_fallbacks(last.get("fallbacks", {}))
    return Status(
        name=run.name,
        state=_state(running, finished, bool(failure)),
        step=step,
        tokens=newest.counters.tokens if newest else 0,
        progress=newest.progress if newest else 0.0,
        weights_sha256=newest.weights_sha256 if newest else None,
        budget=run.budget.label,
        hours_charged=newest.counters.seconds / 3600 if newest else 0.0,
        objective=newest.objective if newest else None,
        last_step=max(last.get("step", 0), step),
        loss=last.get("loss"),
        tokens_per_second=last.get("tokens_per_second"),
        val_nelbo=scores[-1] if scores else None,
        mirror=run.mirror.repo if run.mirror else None,
        failure=failure,
        warnings=tuple(warnings),
        divergences=len(newest.rollbacks) if newest else 0,
        max_dollars=run.max_dollars,
        val_tokens_per_pass=drafted[-1] if drafted else None,
    )


def _state(running: bool, finished: bool, failed: bool) -> State:
    if running:
        return "running"
    if finished:
        return "finished"
    return "failed" if failed else "paused"


def _symptoms(steps: Sequence[Event], running: bool) -> list[str]:
    if not steps:
        return []
    symptoms, last = [], steps[-1]
    silence = time.time() - last["time"]
    if running and silence > max(_STALL_SECONDS, 10 * last["seconds"]):
        symptoms.append(f"No step for {format_duration(silence)}: it is uploading, or has stalled.")
    if last["skipped"]:
        symptoms.append(f"Step {last['step']} was skipped as not finite.")
    losses = [s["loss"] for s in steps if s["stage"] == last["stage"] and s["loss"] is not None]
    windows = [
        statistics.median(losses[end - _WINDOW : end])
        for end in range(len(losses), _WINDOW - 1, -_WINDOW)
    ]
    if windows and windows[0] > _DIVERGED_FACTOR * min(windows):
        symptoms.append(f"The loss may be diverging: {windows[0]:.2f}, up from {min(windows):.2f}.")
    return symptoms


def describe(status: Status) -> str:
    lines = [
        f"{status.name}: {status.state}, {status.progress:.1%} through its schedule. "
        f"Budget: {in_words(status.budget)}.",
        f"Saved: step {status.step}, {status.tokens:,} tokens, "
        f"{format_duration(status.hours_charged * 3600)} of training.",
    ]
    if status.loss is not None:
        lines.append(
            f"Last step: {status.last_step}, loss {status.loss:.3f}, "
            f"{status.tokens_per_second:,.0f} tokens/s."
        )
    if status.val_nelbo is not None:
        lines.append(f"Last validation bound: {status.val_nelbo:.3f} nats per token.")
    if status.val_tokens_per_pass is not None:
        lines.append(f"Last validation: {status.val_tokens_per_pass:.2f} tokens a pass.")
    if status.objective == "draft" and not status.tokens:
        lines.append("The parent is still answering prompts. The schedule begins after that.")
    if status.mirror:
        lines.append(f"Mirror: {status.mirror}.")
    if status.max_dollars:
        lines.append(f"Spending limit on a rented machine: ${status.max_dollars:,.2f}.")
    if status.failure:
        lines.append(f"The last session failed: {status.failure}")
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in status.warnings)])
