"""Inside a container: run the very command of a rented box, under a lease and with a bill.

A refusal is a result, and a crash is raised, so that Modal records it as one.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from clanker.cloud.calls import SessionFailedError
from clanker.cloud.child import Child
from clanker.cloud.compile_cache import prune_compile_cache, use_compile_cache
from clanker.cloud.ledger import PLATFORM_SECONDS, Bill
from clanker.cloud.request import ModalRequest, new_id
from clanker.cloud.services import CloudServices, Volume, stop_key
from clanker.cloud.store import Lease
from clanker.console.log import log
from clanker.console.suggestions import modal_command
from clanker.devices.gpu_specs import parse_gpu
from clanker.errors import UsageError
from clanker.planning.modal_hardware import PREP_HARDWARE, Hardware
from clanker.run_control.request import PREP_PRICE_VARIABLE
from clanker.run_control.stop_rules import count_saves
from clanker.serialization.tables import Table

KILLED = 128 + 9
_SAVE_SECONDS = 25.0  # Modal kills 30 s after a preemption's signal
_STOP_AT_SHARE, _KILL_AT_SHARE = 0.6, 0.9  # of a lease that lapses: what lies between is for a save
_TAKEOVER_WAIT_LEASES = 3
_ENDING_LEASES = 2  # the time that is allowed for a last step, save and upload
_ENDING_UPLOADS = 3  # checkpoints: one on its way, the last, and the weights that are published
_COMMIT_SECONDS = 120.0
_SHORTEST_TOOL_SECONDS = 120.0


def prepare(services: CloudServices, request: ModalRequest, slot: str | None = None) -> Table:
    """On CPUs. It opens the run too, so that a conflict or a bad token costs no GPU time."""
    run, (card, count) = str(request.run), parse_gpu(request.gpu)
    prep_lease = services.prep_lease(new_id())
    extra = ["--prepare-only", f"--ranks={count}", f"--plan-for={card.name}", "--deadline=inf"]
    if not any(argument.startswith("--workers=") for argument in request.arguments):
        extra.append(f"--workers={PREP_HARDWARE.cores}")  # the host shows more than are ours
    with closing(open_bill(services, run, PREP_HARDWARE)) as bill:
        if not _is_wanted(services, request, slot):
            return {"code": 0}
        with _as_writer(services, run) as lease:
            services.retrying(prep_lease.take)
            with prep_lease.kept():
                with suppress(OSError):
                    prune_compile_cache(services.runs_root)
                price = {PREP_PRICE_VARIABLE: f"{services.dollars_per_hour(PREP_HARDWARE):.3f}"}
                command = _launch_command(services, request, extra)
                return _write_run(services, run, command, [lease, prep_lease], bill, price)


def train(services: CloudServices, request: ModalRequest, slot: str | None = None) -> Table:
    """A restarted call finds the deadline of its first start."""
    run = str(request.run)
    with closing(open_bill(services, run, request.hardware)) as bill:
        if not _is_wanted(services, request, slot):
            return {"code": 0}
        rate = services.dollars_per_hour(request.hardware)
        seconds = bill.earlier.box_seconds(rate, request.hours * 3600) - PLATFORM_SECONDS
        deadline = services.write_once(f"deadline/{request.id}", services.started + seconds)
        if time.time() >= deadline:
            log.info("The session's time is over.")
            return {"code": 0}
        with _as_writer(services, run) as lease:
            extra, record = [f"--deadline={deadline}"], services.folder(run).record()
            if record is not None and record.max_dollars and bill.earlier.limit:
                extra.append(f"--max-dollars={bill.earlier.limit}")  # in place of a rented box's
            command = _launch_command(services, request, extra)
            cache = use_compile_cache(services.runs_root, request.gpu)
            return _write_run(services, run, command, [lease], bill, cache)


def push(services: CloudServices, run: str, arguments: Sequence[str], hardware: Hardware) -> Table:
    """No spending limit holds it back: it costs cents, and may be what saves the run."""
    with closing(open_bill(services, run, hardware)) as bill, _as_writer(services, run) as lease:
        return _write_run(services, run, arguments, [lease], bill, stoppable=False)


def use_model(
    services: CloudServices, run: str, arguments: Sequence[str], hardware: Hardware
) -> Table:
    """A command that only reads the run. What it prints is returned."""
    with closing(open_bill(services, run, hardware)) as bill:
        services.reload(services.data)
        bill.earlier.require(services.dollars_per_hour(hardware), _SHORTEST_TOOL_SECONDS)
        child = Child(arguments, services, capture=True)
        try:
            while child.is_running:
                bill.update()
                child.wait(bill.beat_seconds)
        finally:
            child.kill()
    _commit(services.runs).join(_COMMIT_SECONDS)
    return {**_result_of(child), "output": child.output}


def open_bill(services: CloudServices, run: str, hardware: Hardware) -> Bill:
    services.reload(services.runs)
    beat_seconds = services.writer_lease(run).beat_seconds
    rate = services.dollars_per_hour(hardware)
    return Bill(services.ledger(run), rate, services.started, beat_seconds)


def _is_wanted(services: CloudServices, request: ModalRequest, slot: str | None) -> bool:
    """A call may be started twice, if the reply to the first start was lost. One gets the slot."""
    if slot is not None:
        call = services.calls.current()
        if services.write_once(slot, call) != call:
            log.info("Another call does this work.")
            return False
        services.note_call(str(request.run), "worker", call, request.id)
    return not services.is_asked_to_stop(str(request.run))


@contextmanager
def _as_writer(services: CloudServices, run: str) -> Iterator[Lease]:
    """A lingering or dead holder is waited out. Waiting for a live one would only cost money."""
    lease = services.writer_lease(run, new_id())
    if not services.retrying(lambda: lease.take(_TAKEOVER_WAIT_LEASES * lease.seconds)):
        stop = modal_command("stop", run)
        raise UsageError(f"Another container is working on this run. End it with `{stop}`.")
    with lease.kept():
        yield lease


def _launch_command(services: CloudServices, request: ModalRequest, extra: list[str]) -> list[str]:
    return [
        "launch",
        f"--dollars-per-hour={services.dollars_per_hour(request.hardware):.3f}",
        *request.arguments,
        f"--run={request.run}",
        f"--data-root={services.data_root}",
        f"--runs-root={services.runs_root}",
        *extra,
    ]


def _write_run(
    services: CloudServices,
    run: str,
    arguments: Sequence[str],
    leases: list[Lease],
    bill: Bill,
    env: Mapping[str, str] | None = None,
    *,
    stoppable: bool = True,
) -> Table:
    services.reload(services.data, services.runs)  # the last holder may have written until just now
    child = Child(arguments, services, env)
    saves, asked = count_saves(services.folder(run)), threading.Event()

    def ask_to_stop(reason: str) -> None:
        if stoppable and not asked.is_set():
            log.info("%s", reason)
            asked.set()
            child.ask_to_stop()

    def on_heartbeat() -> None:
        nonlocal saves
        bill.update(child.egress_bytes)
        newest = services.folder(run).checkpoints()[:1] if child.egress_bytes else []
        ending_bytes = _ENDING_UPLOADS * sum(checkpoint.size_bytes for checkpoint in newest)
        if bill.egress_uses_up_limit(_ENDING_LEASES * services.lease_seconds, ending_bytes):
            ask_to_stop("With what uploads cost, the spending limit is nearly reached.")
        if (count := count_saves(services.folder(run))) != saves:
            saves = count
            _commit(services.runs)
        if services.store.get(stop_key(run)):
            ask_to_stop("The session was asked to stop.")

    done = repeat_in_background(on_heartbeat, leases[0].beat_seconds)
    try:
        lost_lease = _watch(child, leases)
    except BaseException:  # a preemption or a cancellation, which must be raised again
        child.ask_to_stop()
        child.wait(_SAVE_SECONDS)
        raise
    finally:
        done.set()
        child.kill()
        bill.update(child.egress_bytes)
        for thread in [_commit(services.runs), _commit(services.data)]:
            thread.join(_COMMIT_SECONDS)
    if lost_lease and child.exit_code:
        return {"code": KILLED, "error": "Its lease could not be renewed."}
    if asked.is_set() and child.exit_code == 128 + signal.SIGTERM:
        return {"code": 0}
    return _result_of(child)


def _result_of(child: Child) -> Table:
    if child.exit_code == 0:
        return {"code": 0}
    if child.exit_code == UsageError.exit_code:
        return {"code": child.exit_code, "error": child.last_error}
    raise SessionFailedError(child.last_error)


def _watch(child: Child, leases: list[Lease]) -> bool:
    """Until the child ends. True if we ended it, since a lease was about to lapse."""
    warned = False
    while child.is_running:
        lapsed = max(lease.share_lapsed for lease in leases)
        if lapsed > _KILL_AT_SHARE:
            child.kill()
            return True
        if lapsed > _STOP_AT_SHARE and not warned:
            log.warning("This container's lease on the run cannot be renewed. Saving and stopping.")
            child.ask_to_stop()
            warned = True
        time.sleep(0.05)
    return warned


def repeat_in_background(action: Callable[[], None], seconds: float) -> threading.Event:
    """Until the returned event is set."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            try:
                action()
            except Exception as error:
                log.warning("%s The work goes on.", error)

    threading.Thread(target=repeat, daemon=True).start()
    return done


def _commit(volume: Volume) -> threading.Thread:
    """In a thread, as it may retry for long. The platform commits by itself too."""

    def commit() -> None:
        try:
            volume.commit()
        except Exception as error:
            if "open files" not in str(error):  # the commit is made; only its reload is refused
                log.warning("A volume could not be committed yet (%s).", error)

    thread = threading.Thread(target=commit, daemon=True)
    thread.start()
    return thread
