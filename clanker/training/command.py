"""One session from its options to its exit code, on one rank or on many."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from clanker.console.log import log, log_to_file
from clanker.data.folder import DataFolder
from clanker.devices.probe import choose_device
from clanker.errors import ClankerError, OutOfTimeError, UsageError
from clanker.monitoring.step_report import OnStep
from clanker.options import to_arguments, unset_variables
from clanker.run_control.opening import OpenRun, open_run
from clanker.run_control.options import TrainOptions
from clanker.run_control.request import SessionRequest
from clanker.run_folder.costs import charging
from clanker.run_folder.run import FAILURE_FILE, LOG_FILE
from clanker.system.processes import RENDEZVOUS_VARIABLE, STOP_EXIT_CODES, spawn, supervise
from clanker.training.ending import Ending, upload_for_dead_session
from clanker.training.ranks import Ranks
from clanker.training.supervisor import Supervisor
from clanker.training.timebox import TimeBox

_SUPERVISED_VARIABLE = "_CLANKER_SUPERVISED"


def train(request: SessionRequest, on_step: OnStep | None = None) -> int:
    """Returns the exit code. Rank 0 opens the run and ends the session, and calls `on_step`."""
    ranks, options = Ranks.from_environment(), request.options.session
    cuda = options.device != "cpu" and request.gpus.count > 0 and not request.gpus.chips
    if request.gpus.chips and ranks.count > 1:
        raise UsageError("One process drives all of a TPU's chips. Start a single one.")
    if cuda and ranks.local_rank >= request.gpus.count:
        raise UsageError(
            f"There are more ranks than this machine's {request.gpus.count} GPUs. Start one "
            "training process for each GPU."
        )
    if not ranks.leads:
        log.setLevel(logging.WARNING)
    supervisor = Supervisor(TimeBox(request.deadline))
    with closing(supervisor), ranks.joined(cuda), ExitStack() as stack:
        opened, ending = None, None
        with ranks.failing_together():
            if ranks.leads:
                stack.enter_context(locked_run(request, ranks.count))
                opened = open_run(request, ranks.count)
        run: OpenRun = ranks.from_leader(opened)
        supervisor.time_box.deadline = min(request.deadline, run.deadline)
        if ranks.leads:
            ending = Ending(run, request.options.mirror, supervisor.time_box)
            stack.callback(ending.close)
            supervisor.folder, supervisor.end_session = run.folder, ending.salvage
        try:
            reason = "finished"
            if run.has_work:
                with ranks.failing_together():
                    device_type = choose_device(run.recipe.size, options.device, request.gpus)
                    data = _verified_data(run, request)
                from clanker.training.assembly import SessionContext, run_session  # loads torch

                context = SessionContext(
                    options, device_type, ranks, supervisor, on_step, request.gpus.chips
                )
                reason = run_session(run, data, context, ending, stack)
        except (Exception, KeyboardInterrupt) as error:
            supervisor.begin_ending()
            if ending:
                ending.salvage()
            if (plain := ranks.explain(error)) is not error:
                raise plain from None
            raise
        supervisor.begin_ending()
        return ending.conclude(reason) if ending else 0


def prepare(request: SessionRequest, ranks: int) -> OpenRun:
    """Open the run for ranks that start later. One with no work left is concluded at once."""
    with closing(Supervisor(TimeBox(request.deadline))) as supervisor, locked_run(request, ranks):
        run = open_run(request, ranks)
        supervisor.begin_ending()
        if not run.has_work:
            with closing(Ending(run, request.options.mirror, supervisor.time_box)) as ending:
                ending.conclude("finished")
        return run


@contextmanager
def locked_run(request: SessionRequest, ranks: int) -> Iterator[None]:
    """Lock the run, keep its log and its costs, and record a failure for `clanker status`."""
    folder = request.folder
    if folder.path.exists() and not folder.path.is_dir():
        raise UsageError(f"{folder.path} is a file. A run needs a folder.")
    costs = charging(folder, request.started, request.dollars_per_hour(ranks))
    try:
        with folder.lock(), log_to_file(folder.path / LOG_FILE), costs:
            (folder.path / FAILURE_FILE).unlink(missing_ok=True)
            try:
                yield
            except (UsageError, OutOfTimeError):
                raise
            except Exception as error:
                log.error("%s", error, extra={"on_display": True})
                folder.record_failure(error)
                raise
    except UsageError:
        folder.remove_if_unused()
        raise


def _verified_data(run: OpenRun, request: SessionRequest) -> DataFolder:
    data = DataFolder.open(request.data_dir or Path(run.record.data_dir))
    if data.meta.fingerprint != run.record.data.fingerprint:
        raise UsageError(f"{data.path} on this node is not the data of this run.")
    data.verify()
    where = f"from step {run.counters.step}" if run.checkpoint else "from the start"
    log.info(
        "Run %s goes %s, with a budget of %s.", run.record.name, where, run.budget_schedule.budget
    )
    return data


def run_ranks(run: OpenRun, options: TrainOptions, count: int) -> int:
    """`clanker train` on that many ranks of this machine."""
    arguments = [
        f"--ckpt-dir={run.folder.path}",
        *to_arguments(options),
        f"--deadline={run.deadline}",
    ]
    threads = os.environ.get("OMP_NUM_THREADS") or str(max((os.cpu_count() or 1) // count, 1))
    time_box = TimeBox(run.deadline)
    with tempfile.TemporaryDirectory() as scratch:
        shared = {
            **unset_variables(TrainOptions),
            "WORLD_SIZE": str(count),
            "OMP_NUM_THREADS": threads,
            RENDEZVOUS_VARIABLE: f"file://{scratch}/ranks",
            _SUPERVISED_VARIABLE: "1",
        }
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
        children = [spawn(["train", *arguments], env=shared | place) for place in places]
        code = supervise(
            children, run.deadline, options.session.stall_seconds(), time_box.note_signal
        )
    if children[0].returncode in (None, -signal.SIGKILL):
        run.folder.record_failure(ClankerError("Rank 0 hung or was killed."))
    if code not in (0, UsageError.exit_code, *STOP_EXIT_CODES) and not time_box.signal:
        upload_for_dead_session(run.folder, time_box)  # rank 0 may have died, or been hurried
    return code


def detach_from_torchrun(arguments: Sequence[str], deadline: float, stall_seconds: float) -> None:
    """torchrun kills its workers 30 s after a signal. So a child trains, and finishes its save."""
    if "TORCHELASTIC_RUN_ID" in os.environ and _SUPERVISED_VARIABLE not in os.environ:
        command = ["train", *arguments, f"--deadline={deadline}"]
        child = spawn(command, env={**unset_variables(TrainOptions), _SUPERVISED_VARIABLE: "1"})
        sys.exit(supervise([child], deadline, stall_seconds))
