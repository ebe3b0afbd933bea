"""Going back to the last good checkpoint after a divergence. Rank 0 does it.

That checkpoint gets a new manifest, which records the rollback and the rows to go on from. One
atomic write thus makes it the newest, and a kill before that write only repeats the divergence.
"""

from dataclasses import replace

from clanker.console.log import log
from clanker.hub_mirror.history import open_history
from clanker.hub_mirror.options import NO_MIRROR, MirrorOptions
from clanker.recipe.budget import BudgetSchedule, Counters
from clanker.run_control.health import usual_loss
from clanker.run_control.opening import OpenRun
from clanker.run_control.parent import find_parent
from clanker.run_folder.checkpoint import Checkpoint
from clanker.run_folder.records import CheckpointRecord, Rollback
from clanker.training.engines.base import Engine
from clanker.training.saver import Saver


def roll_back(
    run: OpenRun, diverged: CheckpointRecord, engine: Engine, saver: Saver
) -> CheckpointRecord:
    """Restore the state, and return the record to go on from. `diverged` describes the present."""
    losses = diverged.loss_history
    assert losses is not None and losses.suspect_since is not None
    saver.wait()
    # A step's loss comes from the weights before it, so those are the first that are in doubt.
    good = _last_good(run, before_step=losses.suspect_since - 1)
    start = replace(
        diverged,
        counters=Counters(),
        pace=BudgetSchedule(diverged.pace.budget),
        objective=run.recipe.stages[0].objective,
        pre_decay=False,
        loss_history=None,
    )
    record = good.record if good else start
    at_step = min(losses.suspect_since, diverged.counters.step)
    rollback = Rollback(at_step, record.counters.step, losses.suspects[-1], usual_loss(losses))
    record = replace(
        record,
        run=diverged.run,
        lineage=diverged.lineage,
        counters=replace(record.counters, rows=diverged.counters.rows),
        pace=record.pace.refit(diverged.pace.budget, record.counters),
        rollbacks=(*diverged.rollbacks, rollback),
        validation_due=False,
    )
    if good:
        engine.load(good, None)
        saver.adopt(Checkpoint.commit(good.path, record))
    else:
        engine.load(None, run.source or find_parent(run.record))
        saver.save(record)
        saver.wait()
    going_on = " Training resumes at half the learning rate, and skips the rows that caused it."
    log.warning("%s.%s", rollback, "" if record.has_given_up else going_on)
    return record


def _last_good(run: OpenRun, before_step: int) -> Checkpoint | None:
    """None if the run has to go back to its start. The mirror is asked if the disk lacks it."""

    def is_good(record: CheckpointRecord) -> bool:
        step, is_older = record.counters.step, record.lineage.serial <= run.head.serial
        abandoned = is_older and step > run.counters.step  # by a raised budget
        return step < before_step and not record.is_suspect and not abandoned

    with open_history(run.folder, MirrorOptions(NO_MIRROR)) as history:
        good = history.go_back(is_good)
    if run.record.mirror and (good is None or run.low_disk):
        with open_history(run.folder, MirrorOptions(prefer="disk")) as history:
            good = history.go_back(is_good)
    held = run.folder.checkpoints()
    if good is None and held and held[-1].record.lineage.serial > 1:
        held[-1].verify()
        return held[-1]  # the earlier ones are out of reach, and the start would lose them all
    return good
