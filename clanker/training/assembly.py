"""Building a session's parts from an open run, and running it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from clanker.console.log import counted, format_duration, log
from clanker.data.folder import DataFolder
from clanker.model import Batch
from clanker.monitoring.reporter import Reporter
from clanker.monitoring.step_report import OnStep
from clanker.monitoring.trackers import CLOSING_SECONDS
from clanker.recipe.schema import Stage
from clanker.run_control.opening import OpenRun
from clanker.run_control.options import SessionOptions
from clanker.system.processes import on_stop_signals
from clanker.training.batches import Batches
from clanker.training.ending import Ending
from clanker.training.engines.base import Engine, LanguageModelEngine
from clanker.training.engines.pytorch.engine import build_engine
from clanker.training.ranks import Ranks
from clanker.training.saver import Saver
from clanker.training.session import LeaderServices, Session
from clanker.training.supervisor import START_UP, Supervisor
from clanker.training.validation import Validation, Validator

_START_UP_SECONDS = 3600.0  # to load, compile and rehearse

Parts = tuple[Engine, Validation, Callable[..., Session]]


@dataclass(frozen=True)
class SessionContext:
    """Where and how a session runs."""

    options: SessionOptions
    device_type: str
    ranks: Ranks
    supervisor: Supervisor
    on_step: OnStep | None = None
    chips: int = 0  # of a TPU, which one rank drives


def run_session(
    run: OpenRun, data: DataFolder, context: SessionContext, ending: Ending | None, stack: ExitStack
) -> str:
    """Returns why the loop stopped. `ending` is rank 0's, and `stack` closes after it has run."""
    options, ranks, supervisor = context.options, context.ranks, context.supervisor
    supervisor.expect(START_UP, max(_START_UP_SECONDS, 10 * options.stall_seconds()))
    ids = (data.meta.mask_id, data.meta.eot_id, data.meta.start_id)
    batches = Batches(run.recipe, data.stream("train"), *ids)
    stack.callback(batches.close)
    build = _drafter_parts if run.recipe.drafter else _language_model_parts
    engine, validator, make_session = build(run, data, batches, context)
    engine.synchronize()
    stack.enter_context(on_stop_signals(supervisor.time_box.on_signal))
    leader = _leader_services(run, data, context, engine, ending, stack) if ending else None
    # A callback may take as long as it likes, within the time box.
    stall_seconds = math.inf if context.on_step else options.stall_seconds(engine.is_compiled)
    session = make_session(
        run, options, engine, batches, validator, supervisor, stall_seconds, ranks, leader
    )
    try:
        return session.train()
    finally:
        if leader:
            leader.reporter.close_display()


def _language_model_parts(
    run: OpenRun, data: DataFolder, batches: Batches, context: SessionContext
) -> Parts:
    engine: LanguageModelEngine
    if context.device_type == "xla":
        from clanker.training.engines.xla.engine import build_xla_engine

        engine = build_xla_engine(run, context.options)
    else:
        engine = build_engine(run, context.options, context.device_type, context.ranks)
    rehearse(run, engine, lambda stage: batches.draw(stage, 0, 0), context)
    has_parent = run.record.parent is not None
    return engine, Validator(engine, data, run.recipe, context.ranks, has_parent), Session


def _drafter_parts(
    run: OpenRun, data: DataFolder, batches: Batches, context: SessionContext
) -> Parts:
    from clanker.training.drafting.engine import build_draft_engine
    from clanker.training.drafting.session import DraftSession, longest_batch
    from clanker.training.drafting.validation import DraftValidator

    engine = build_draft_engine(run, context.options, context.device_type, context.ranks)
    rehearse(run, engine, partial(longest_batch, run.recipe), context)
    validator = DraftValidator(engine, run.recipe, context.ranks)
    return engine, validator, partial(DraftSession, data=data)


def _leader_services(
    run: OpenRun,
    data: DataFolder,
    context: SessionContext,
    engine: Engine,
    ending: Ending,
    stack: ExitStack,
) -> LeaderServices:
    options, time_box, uploader = context.options, context.supervisor.time_box, ending.uploader
    saver = ending.saver = Saver(run, engine, data.tokenizer_file.read_bytes(), uploader)
    stack.callback(saver.close)

    def session_line() -> str:
        parts = [f"session left {format_duration(max(time_box.seconds_left(), 0))}"]
        parts.append(f"saved step {saver.newest.step}" if saver.newest else "not saved yet")
        if uploader is not None and saver.newest is not None:
            parts.append(f"mirror {counted(uploader.steps_behind(), 'step')} behind")
        return ", ".join(parts)

    reporter = Reporter(
        run,
        options,
        engine.hardware,
        context.chips or context.ranks.count,
        session_line,
        context.on_step,
    )
    stack.callback(reporter.close)
    third = time_box.seconds_left() / 3
    tracker_seconds = min(CLOSING_SECONDS, third) if options.tracker else 0

    def ending_seconds() -> float:
        return tracker_seconds + (uploader.reserve_seconds(third) if uploader else 0)

    return LeaderServices(saver, reporter, uploader, ending_seconds)


def rehearse(
    run: OpenRun, engine: Engine, batch_of: Callable[[Stage], Batch], context: SessionContext
) -> None:
    """Try the shape of every stage still to come, so that none fails hours from now."""
    progress = run.budget_schedule.progress(run.counters)
    ahead = [stage for stage in run.recipe.stages if stage.until > progress]
    kinds = {(run.recipe.step_shape(s), context.chips and s.objective): s for s in ahead}
    for (shape, _), stage in kinds.items():
        began = time.monotonic()
        fit = engine.rehearse(batch_of(stage), shape)
        if context.device_type == "cpu" and shape == run.recipe.step_shape(ahead[0]):
            estimate = (time.monotonic() - began) * shape.rows / fit.rows / 2
            context.supervisor.time_box.note_step(estimate, shape)
        log.info(
            "Steps of %s of %s tokens, spans up to %s: micro-batch %d%s.",
            *(counted(shape.rows, "row"), f"{shape.row_len:,}", f"{shape.span:,}", fit.rows),
            ", with recomputation" if fit.recompute else "",
        )
