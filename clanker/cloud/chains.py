"""Chained sessions: a schedule looks at each enrolled run, and starts a session if one is due.

Ticks may overlap. A tick decides and records only while it holds the run's session lease, which
it then hands to the session that it starts.
"""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from clanker.cloud.calls import BillingError
from clanker.cloud.request import ModalRequest, new_id
from clanker.cloud.services import CloudServices
from clanker.console.log import log
from clanker.errors import UsageError
from clanker.run_control.stop_rules import Streak, count_saves, reason_to_stop
from clanker.run_folder.run import RunFolder
from clanker.serialization.tables import from_table, to_table

TICK_MINUTES = 5
UTC = timezone.utc  # noqa: UP017, since the laptop may have Python 3.10
_TRAINING_SHARE = 0.8  # of a session's time box, at the least, that counts towards --budget-hours
_BETWEEN_SESSIONS = timedelta(minutes=30)
_SLACK = timedelta(days=1)  # for prep, queues and failed sessions


@dataclass(frozen=True)
class Chain:
    order: ModalRequest  # stored under this name, which older deployments read
    cron: str | None = None
    timezone: str = "UTC"
    sessions: int = 0
    streak: Streak | None = None  # None until its first session
    judged: bool = True  # whether the last session counts in `streak` yet
    started_at: float = 0.0  # the last session
    ended: str | None = None  # and why

    def is_due(self, now: datetime) -> bool:
        """Whether a minute that the cron expression names is just past, and still unused."""
        if self.cron is None:
            return True
        zone = _zone(self.timezone)
        since = max(
            now - timedelta(minutes=2 * TICK_MINUTES), datetime.fromtimestamp(self.started_at, zone)
        )
        due = _next_time(self.cron, since.astimezone(zone))
        return due is not None and due <= now

    def ends_before(self, moment: datetime, now: datetime, hours_left: float) -> bool:
        """Whether that much training is done by `moment`, by a cautious estimate."""
        ends = now.astimezone(_zone(self.timezone)) + _SLACK
        while 0 < hours_left < math.inf and ends < moment:
            begins = _next_time(self.cron, ends) if self.cron else ends
            hours = min(self.order.hours, hours_left / _TRAINING_SHARE)
            ends = (begins or moment) + timedelta(hours=hours) + _BETWEEN_SESSIONS
            hours_left -= self.order.hours * _TRAINING_SHARE
        return hours_left <= 0 and ends < moment


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)  # Windows has no zones without tzdata
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"--timezone {name} is not known. Write it as Europe/Paris.") from None


def check_schedule(cron: str | None, timezone: str) -> None:
    now = datetime.now(_zone(timezone))
    if cron is not None and _next_time(cron, now) is None:
        raise UsageError(f"--cron {cron!r} names a time that never comes.")


def _next_time(cron: str, after: datetime) -> datetime | None:
    from cronsim import CronSim, CronSimError

    try:
        return next(CronSim(cron, after), None)
    except CronSimError as error:
        raise UsageError(f"--cron {cron!r}: {error}. Nightly is '0 22 * * *'.") from None


def read_chain(services: CloudServices, run: str) -> Chain | None:
    table = services.retrying(lambda: services.chains.get(run))
    return None if table is None else from_table(Chain, table, f"The chain of {run}")


def enrolled_runs(services: CloudServices) -> list[str]:
    return sorted(run for run, _ in services.retrying(services.chains.items))


def _write_chain(services: CloudServices, chain: Chain) -> None:
    services.retrying(lambda: services.chains.put(str(chain.order.run), to_table(chain)))


def enrol(services: CloudServices, chain: Chain) -> None:
    _write_chain(services, chain)
    services.ask_to_stop(str(chain.order.run), False)
    pause(services, str(chain.order.run), False)


def pause(services: CloudServices, run: str, paused: bool = True) -> None:
    """A key of its own, so that no tick writes over it. A running session goes on to its end."""
    services.write(f"paused/{run}", paused)


def end(services: CloudServices, run: str, reason: str) -> None:
    if (chain := read_chain(services, run)) is not None:
        _write_chain(services, replace(chain, ended=reason))
        log.warning("The chain of %s ends, since %s.", run, reason)


def resumed(chain: Chain, max_dollars: float | None, secret: str | None) -> Chain:
    """The chain as it is to be enrolled again, with a clean record."""
    request = chain.order
    request = replace(
        request, max_dollars=max_dollars or request.max_dollars, secret=secret or request.secret
    )
    return replace(chain, order=request, streak=None, judged=True, ended=None)


def is_paused(services: CloudServices, run: str) -> bool:
    return bool(services.read(f"paused/{run}")) or services.is_asked_to_stop(run)


def state_of(services: CloudServices, run: str, chain: Chain) -> str:
    if chain.ended:
        return f"ended, since {chain.ended}"
    return (
        "paused" if is_paused(services, run) else "running" if services.is_alive(run) else "waiting"
    )


def tick(services: CloudServices, now: datetime) -> None:
    for run in enrolled_runs(services):
        try:
            _tick_run(services, run, now)
        except BillingError as error:
            end(services, run, error.cause)
        except Exception as error:  # one run's trouble is no reason to leave the others waiting
            log.warning("The chain of %s is left for the next tick: %s", run, error)


def _tick_run(services: CloudServices, run: str, now: datetime) -> None:
    chain, lease = read_chain(services, run), services.session_lease(run, new_id())
    if chain is None or chain.ended or is_paused(services, run):
        return
    if (chain.judged and not chain.is_due(now)) or services.is_alive(run):
        return
    if not chain.judged and services.was_cancelled(run):
        log.info("The last session of %s was cancelled, so its chain is paused.", run)
        pause(services, run)
        return
    if not services.retrying(lease.try_take):
        return
    services.reload(services.runs)
    chain = _judge(services, run, read_chain(services, run) or chain)
    if chain.ended or not chain.is_due(now):
        _write_chain(services, chain)
        log.info("The chain of %s %s.", run, f"ends: {chain.ended}" if chain.ended else "waits")
        lease.release()
        return
    request = replace(chain.order, id=lease.holder, scheduled=True)
    # The limit is in the ledger from now on, where a later command may change it.
    started = replace(chain, order=replace(chain.order, max_dollars=None), judged=False)
    _write_chain(
        services, replace(started, sessions=chain.sessions + 1, started_at=now.timestamp())
    )
    try:
        call = services.calls.spawn("coordinate", to_table(request), secret=request.secret)
    except BillingError:  # unlike in an outage, it is certain that no session has started
        _write_chain(services, chain)
        lease.release()
        raise
    services.note_call(run, "coordinator", call, request.id)
    log.info("Session %d of %s is started.", chain.sessions + 1, run)


def _judge(services: CloudServices, run: str, chain: Chain) -> Chain:
    folder, request, ledger = services.folder(run), chain.order, services.ledger(run)
    streak = chain.streak or Streak(count_saves(folder))
    streak = streak if chain.judged else streak.after_session(folder)
    if request.max_dollars is not None:
        ledger.set_limit(request.max_dollars)
        services.retrying(services.runs.commit)
    account, ended = ledger.account(), streak.reason_to_give_up
    rate = services.dollars_per_hour(request.hardware)
    # Only after a session of this chain, whose request may have raised the budget.
    if not chain.judged and (reason := reason_not_to_train(folder, request)):
        ended = reason
    elif not account.can_afford(rate, request.hours * 3600):
        ended = account.limit_reached
    return replace(chain, streak=streak, judged=True, ended=ended)


def reason_not_to_train(folder: RunFolder, request: ModalRequest) -> str | None:
    """Why a GPU would find nothing to do."""
    if request.is_smoke:
        return None
    return reason_to_stop(folder, request.options.train.session.stop_at_step)
