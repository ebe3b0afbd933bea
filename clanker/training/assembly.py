"""Building a session's parts from an open run, and running it."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from clanker.data.folder import DataFolder
from clanker.devices import kernel_choice
from clanker.devices.kernel_check import KernelCheck
from clanker.log import counted, format_duration, log
from clanker.mirror.uploader import Uploader
from clanker.model import Network, initialize, initialize_adapter
from clanker.processes import on_stop_signals
from clanker.runs.opening import OpenRun, open_source
from clanker.runs.options import SessionOptions, TrainOptions
from clanker.storage.checkpoint import Checkpoint
from clanker.training.batches import Batches
from clanker.training.ending import Ending
from clanker.training.engine import Engine
from clanker.training.ranks import Ranks
from clanker.training.saver import Saver
from clanker.training.session import LeaderServices, Session
from clanker.training.supervisor import START_UP, Supervisor
from clanker.training.timebox import TimeBox
from clanker.training.validation import Validator
from clanker.watching.reporter import Reporter
from clanker.watching.step_report import OnStep
from clanker.watching.trackers import CLOSING_SECONDS
from clanker.weights.loading import load_weights, network_config

_START_UP_SECONDS = 3600.0  # to load, compile and rehearse


@dataclass(frozen=True)
class Setting:
    """Where and how a session runs."""

    options: TrainOptions
    device: torch.device
    ranks: Ranks
    supervisor: Supervisor
    on_step: OnStep | None = None


def run_session(
    run: OpenRun, data: DataFolder, setting: Setting, ending: Ending | None, stack: ExitStack
) -> str:
    """Returns why the loop stopped. `ending` is rank 0's, and `stack` closes after it has run."""
    options, device, ranks = setting.options.session, setting.device, setting.ranks
    supervisor, time_box = setting.supervisor, setting.supervisor.time_box
    supervisor.expect(START_UP, max(_START_UP_SECONDS, 10 * options.stall_seconds()))
    engine = build_engine(run, options, device, ranks)
    batches = Batches(run.recipe, data.stream("train"), data.meta.mask_id, data.meta.eot_id)
    stack.callback(batches.close)
    rehearse(run, engine, batches, time_box)
    engine.connect()
    validator = Validator(engine.network, engine.kernels, data, run.recipe, ranks)
    stack.enter_context(on_stop_signals(time_box.on_signal))
    leader = _leader_services(run, data, setting, engine, ending, stack) if ending else None
    compiled = engine.kernels.compiler is not None
    # A callback may take as long as it likes, within the time box.
    stall_seconds = math.inf if setting.on_step else options.stall_seconds(compiled)
    session = Session(
        run, options, engine, batches, validator, supervisor, stall_seconds, ranks, leader
    )
    try:
        return session.train()
    finally:
        if leader:
            leader.reporter.close_display()


def _leader_services(
    run: OpenRun,
    data: DataFolder,
    setting: Setting,
    engine: Engine,
    ending: Ending,
    stack: ExitStack,
) -> LeaderServices:
    options, time_box, uploader = (
        setting.options.session,
        setting.supervisor.time_box,
        ending.uploader,
    )
    saver = ending.saver = Saver(run, engine.state(), data.tokenizer_file.read_bytes(), uploader)
    stack.callback(saver.close)

    def session_line() -> str:
        return _session_line(time_box, saver.newest, uploader)

    reporter = Reporter(
        run, options, setting.device, setting.ranks.count, session_line, setting.on_step
    )
    stack.callback(reporter.close)
    third = time_box.seconds_left() / 3
    charts = min(CLOSING_SECONDS, third) if options.tracker else 0

    def ending_seconds() -> float:
        return charts + (uploader.reserve_seconds(third) if uploader else 0)

    def start_over() -> None:
        for tensor in engine.state().optimizer.values():
            tensor.zero_()
        _set_weights(
            engine, replace(run, checkpoint=None, source=run.source or open_source(run.record))
        )

    return LeaderServices(saver, reporter, uploader, ending_seconds, start_over)


def build_engine(
    run: OpenRun, options: SessionOptions, device: torch.device, ranks: Ranks
) -> Engine:
    """Rank 0 gets the run's weights. The others are sent them later."""
    meta, major = run.record.data, kernel_choice.capability(device)
    config = network_config(run.recipe.model, meta.vocab_size, meta.mask_id, run.recipe)
    precision, reason = kernel_choice.choose_precision(major, options.precision)
    compiled = options.compile == "on" or (options.compile is None and device.type == "cuda")
    if compiled:  # beside the runs, so that the next session finds it
        kernel_choice.keep_compiled_code_in(run.folder.path.absolute().parent / ".cache")
    wanted = kernel_choice.fastest_kernels(major, precision, compiled)
    check = KernelCheck(config, device)
    kernels = replace(check.available(wanted, major), recompute=bool(options.recompute))
    log.info(
        "%s parameters on %d x %s, in %s (%s), %s.",
        f"{run.recipe.model.parameters(meta.vocab_size):,}",
        *(ranks.count, device.type, precision, reason),
        "compiled" if kernels.compiler else "uncompiled",
    )
    network = Network.to_train(config, device, kernels.dtype)
    engine = Engine(network, run.recipe, kernels, ranks, options.micro_batch, check)
    if ranks.leads:
        _set_weights(engine, run)
    else:
        for weight in engine.network.parameters():
            weight.detach().zero_()
    return engine


def _set_weights(engine: Engine, run: OpenRun) -> None:
    if run.source is not None:
        load_weights(engine.network, run.source)
    if run.checkpoint is not None:
        engine.state().restore(run.checkpoint)
    elif run.source is not None:
        initialize_adapter(engine.network, run.recipe.seed)
    else:
        initialize(engine.network, run.recipe.optimizer.init, run.recipe.seed)


def rehearse(run: OpenRun, engine: Engine, batches: Batches, time_box: TimeBox) -> None:
    """Try the shape of every stage still to come, so that none fails hours from now."""
    progress = run.budget_schedule.progress(run.counters)
    ahead = [stage for stage in run.recipe.stages if stage.until > progress]
    for shape, stage in {run.recipe.step_shape(stage): stage for stage in ahead}.items():
        began = time.monotonic()
        engine.rehearse(batches.draw(stage, 0, 0), shape)
        fit = engine.micro_batching(shape)
        if engine.device.type == "cpu" and shape == run.recipe.step_shape(ahead[0]):
            time_box.note_step((time.monotonic() - began) * shape.rows / fit.rows / 2, shape)
        log.info(
            "Steps of %s of %s tokens, spans up to %s: micro-batch %d%s.",
            *(counted(shape.rows, "row"), f"{shape.row_len:,}", f"{shape.span:,}", fit.rows),
            ", with recomputation" if fit.recompute else "",
        )


def _session_line(time_box: TimeBox, newest: Checkpoint | None, uploader: Uploader | None) -> str:
    parts = [f"session left {format_duration(max(time_box.seconds_left(), 0))}"]
    parts.append(f"saved step {newest.step}" if newest else "not saved yet")
    if uploader is not None and newest is not None:
        parts.append(f"mirror {counted(uploader.steps_behind(), 'step')} behind")
    return ", ".join(parts)
