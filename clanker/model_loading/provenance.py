"""Where a model of ours came from, and what was measured of it."""

from dataclasses import dataclass

from clanker.errors import UsageError
from clanker.recipe.schema import Recipe
from clanker.run_folder.beside_parent import BesideParent, beside_parent_in
from clanker.run_folder.checkpoint import Checkpoint
from clanker.run_folder.costs import read_events
from clanker.run_folder.measured_context import read_reach
from clanker.run_folder.measured_speed import Speed, read_speed
from clanker.run_folder.metrics import of_kind
from clanker.run_folder.records import Parent, RunRecord
from clanker.run_folder.run import RunFolder
from clanker.run_folder.task_scores import TaskScore, scores_in


@dataclass(frozen=True)
class Provenance:
    """An export keeps it in its config."""

    name: str
    recipe: Recipe
    step: int
    tokens: int
    progress: float
    weights_sha256: str
    init_from: str | None = None
    val_nelbo: float | None = None
    val_bits_per_byte: float | None = None
    reach: int | None = None
    parent: Parent | None = None
    vocabulary_sha256: str | None = None
    start_id: int | None = None
    speed: Speed | None = None
    val_tokens_per_pass: float | None = None
    run_id: str | None = None
    beside_parent: BesideParent | None = None
    task_scores: tuple[TaskScore, ...] | None = None


def provenance_of(checkpoint: Checkpoint, recipe: Recipe) -> tuple[Provenance, RunRecord]:
    """Also the run's record: as it is now if the checkpoint lies in its run, or else as it was."""
    record, run = checkpoint.record, RunFolder(checkpoint.path.parent)
    try:
        current = run.record()
    except UsageError:
        current = None
    if current is None or current.id != record.run.id:
        current, events = record.run, []
    else:
        events = read_events(run, thin=True)
    scores = next((e for e in of_kind(events, "validation") if e["step"] == checkpoint.step), {})
    provenance = Provenance(
        name=record.run.name,
        recipe=recipe,
        step=checkpoint.step,
        tokens=record.counters.tokens,
        progress=record.progress,
        weights_sha256=record.weights_sha256,
        init_from=current.init_from,
        parent=current.parent,
        val_nelbo=scores.get("val_nelbo"),
        val_bits_per_byte=scores.get("val_bits_per_byte"),
        reach=read_reach(run.path, record.weights_sha256),
        start_id=record.run.start_id,
        val_tokens_per_pass=scores.get("val_tokens_per_pass"),
        speed=read_speed(run.path, record.weights_sha256),
        run_id=record.run.id,
        beside_parent=beside_parent_in(events, checkpoint.step),
        task_scores=scores_in(events, record.weights_sha256) or None,
    )
    return provenance, current
