"""One session from end to end, as one cheap remote call: prep on CPUs, then training on GPUs.

It notes each call that it starts. Restarted, it waits for that call and starts no second one.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from clanker.cloud import chains
from clanker.cloud.calls import (
    BillingError,
    CallCancelledError,
    CallLostError,
    CloudUnavailableError,
    SessionFailedError,
)
from clanker.cloud.credentials import check_session_credentials
from clanker.cloud.request import BACKSTOP_SECONDS, DAY_SECONDS, ModalRequest
from clanker.cloud.services import CloudServices
from clanker.console.log import log
from clanker.console.suggestions import modal_command
from clanker.errors import ClankerError, UsageError
from clanker.planning.modal_hardware import PREP_HARDWARE
from clanker.run_control.stop_rules import Streak, count_saves
from clanker.serialization.tables import Table, from_table, to_table

_MOST_FAILURES = 4  # in a row, with nothing saved between them
_MOST_ATTEMPTS = 16
_FIRST_PAUSE_LEASES = 0.25
_SHORTEST_RETRY_SECONDS = 300.0  # of the time box. Less would only pay for starting up
_OUTAGE_LEASES = 60.0  # this container costs next to nothing
_DONE: Table = {"code": 0}


def coordinate(services: CloudServices, request: ModalRequest) -> Table:
    """A refusal is a result, unless nobody is there to read it: then it is a failure too."""
    services, verdict = replace(services, outage_leases=_OUTAGE_LEASES), f"failed/{request.id}"
    if failure := services.read(verdict):  # Modal tries a failed coordinator again
        raise SessionFailedError(failure)
    try:
        result = Coordinator(services, request.named()).run()
    except UsageError as error:
        result = {"code": error.exit_code, "error": str(error)}
    except SessionFailedError as error:
        services.write(verdict, str(error))
        raise
    if result["code"] and request.scheduled:
        services.write(verdict, result["error"])
        raise SessionFailedError(result["error"])
    return result


def refuse_second_session(run: str) -> UsageError:
    return UsageError(
        f"A session of {run} is running. See it with `{modal_command('status', run)}`, or end it "
        f"with `{modal_command('stop', run)}`."
    )


@dataclass(frozen=True)
class Attempt:
    """Which call of a function the session is at."""

    streak: Streak
    number: int = 0


class Coordinator:
    def __init__(self, services: CloudServices, request: ModalRequest) -> None:
        self._services, self._request, self._run = services, request, str(request.run)
        self._lease = services.session_lease(self._run, request.id)
        self._folder = services.folder(self._run)

    def run(self) -> Table:
        services, request = self._services, self._request
        others = services.unfinished_calls(self._run, other_than_request=request.id)
        if others or not services.retrying(self._lease.take_unless_alive):
            raise refuse_second_session(self._run)
        with self._lease.kept():
            try:
                return self._prepare_and_train()
            except BillingError as error:
                if request.scheduled:
                    chains.end(services, self._run, error.cause)
                raise
            except services.calls.cancellation:
                timed_out = time.time() - services.started > DAY_SECONDS - BACKSTOP_SECONDS
                if not timed_out:
                    self._stop_after_cancellation()
                raise

    def _prepare_and_train(self) -> Table:
        services, request = self._services, self._request
        services.note_call(self._run, "coordinator", services.calls.current(), request.id)
        if not services.read(f"begun/{request.id}"):
            self._check_may_start()
            services.write(f"begun/{request.id}", self._run)
        if (result := self._call_with_retries("prepare"))["code"]:
            return result
        services.reload(services.runs)
        if not request.trains or services.is_asked_to_stop(self._run):
            return _DONE
        if reason := chains.reason_not_to_train(self._folder, request):
            log.info("No GPU is started, since %s.", reason)
            return _DONE
        if self._deadline() == math.inf:
            self._affordable_seconds()
        return self._call_with_retries("train")

    def _check_may_start(self) -> None:
        services, request = self._services, self._request
        services.reload(services.runs)
        services.ledger(self._run).set_limit(request.max_dollars)
        services.retrying(services.runs.commit)
        seconds = self._affordable_seconds()
        check_session_credentials(request, self._folder.record(), time.time() + seconds)
        if not request.scheduled:
            services.ask_to_stop(self._run, False)

    def _affordable_seconds(self) -> float:
        """Refuses a session that the spending limit leaves no room for."""
        account, request = self._services.ledger(self._run).account(), self._request
        rate = self._services.dollars_per_hour(request.hardware)
        account.require(rate, request.hours * 3600)
        return min(account.seconds_left(rate), request.hours * 3600)

    def _call_with_retries(self, function: str) -> Table:
        """A call that crashes or is lost is retried after a pause, within the time box."""
        services, key = self._services, f"attempt/{self._request.id}/{function}"
        first = to_table(Attempt(Streak(count_saves(self._folder))))
        attempt = from_table(Attempt, services.write_once(key, first), key)
        while (call := self._call_for(function, attempt.number)) is not None:
            try:
                result = services.wait(call)
            except CallCancelledError:
                self._stop_after_cancellation()
                break
            except CallLostError as error:
                result = {"code": ClankerError.exit_code, "error": str(error)}
            if result["code"] in (0, UsageError.exit_code):
                return result
            services.reload(services.runs)
            attempt = Attempt(attempt.streak.after_session(self._folder), attempt.number + 1)
            problem = result.get("error", f"It ended with exit code {result['code']}.")
            if reason := self._reason_to_give_up(attempt):
                raise self._failure(f"The {function} call failed, and {reason}. {problem}")
            services.write(key, to_table(attempt))
            log.warning("The %s call failed, and is retried. %s", function, problem)
            self._back_off(attempt.streak.failures)
        return _DONE

    def _call_for(self, function: str, number: int) -> str | None:
        """The call that holds this attempt's slot, started if need be. None if none is wanted."""
        services, request = self._services, self._request
        slot = f"call/{request.id}/{function}/{number}"
        while (call := services.read(slot)) is None:
            if services.is_asked_to_stop(self._run) or time.time() >= self._deadline():
                return None
            if services.read(f"{slot}/asked") and (call := self._await_claim(slot)):
                break
            if self._lease.share_lapsed >= 1 and not services.retrying(self._lease.try_take):
                raise refuse_second_session(self._run)
            services.write(f"{slot}/asked", True)
            try:
                started = self._spawn(function, slot)
            except CloudUnavailableError as error:
                log.warning("%s The %s call may or may not have started.", error, function)
                continue
            if services.write_once(slot, started) != started:
                with suppress(CloudUnavailableError):  # it would end by itself, once it runs
                    services.calls.cancel(started)
        services.note_call(self._run, "worker", call, request.id)
        return call

    def _await_claim(self, slot: str) -> str | None:
        """A call was asked for, and its id never came back. If it exists, it claims its slot."""
        for _ in range(round(self._lease.seconds / self._lease.beat_seconds)):
            time.sleep(self._lease.beat_seconds)
            if call := self._services.read(slot):
                return call
        return None

    def _spawn(self, function: str, slot: str) -> str:
        request, hardware, timeout = self._request, PREP_HARDWARE, DAY_SECONDS
        if function == "train":
            account, hardware = self._services.ledger(self._run).account(), request.hardware
            seconds = min(
                request.hours * 3600,
                account.seconds_left(self._services.dollars_per_hour(hardware)),
                self._deadline() - time.time(),
            )
            timeout = math.ceil(max(seconds, 0)) + BACKSTOP_SECONDS
        return self._services.calls.spawn(
            function,
            to_table(request),
            slot,
            hardware=hardware,
            timeout=timeout,
            secret=request.secret,
        )

    def _reason_to_give_up(self, attempt: Attempt) -> str | None:
        shortest_seconds = min(_SHORTEST_RETRY_SECONDS, self._request.hours * 3600 / 10)
        if self._deadline() - time.time() < shortest_seconds:
            return "the session's time is over"
        has_trained = self._deadline() < math.inf
        if has_trained and (reason := chains.reason_not_to_train(self._folder, self._request)):
            return f"{reason}, so no GPU is started again"
        if attempt.streak.failures >= _MOST_FAILURES:
            return f"that makes {_MOST_FAILURES} times in a row with nothing saved"
        if attempt.number >= _MOST_ATTEMPTS:
            return f"that makes {_MOST_ATTEMPTS} times in one session"
        return None

    def _back_off(self, failures: int) -> None:
        """A dead trainer's lease is waited out here too, where no GPU is billed for it."""
        services, writer = self._services, self._services.writer_lease(self._run)
        earliest = time.time() + _FIRST_PAUSE_LEASES * writer.seconds * 2 ** max(failures - 1, 0)
        while time.time() < earliest + writer.seconds and not services.is_asked_to_stop(self._run):
            if time.time() >= earliest and not services.retrying(writer.is_held):
                return
            time.sleep(writer.beat_seconds)

    def _failure(self, message: str) -> SessionFailedError:
        """A trainer that was killed could not record why, for `status`."""
        error = SessionFailedError(message)
        if self._folder.record() is not None and not self._request.is_smoke:
            self._folder.record_failure(error)
            self._services.retrying(self._services.runs.commit)
        return error

    def _stop_after_cancellation(self) -> None:
        log.warning("A Modal call of this session was cancelled, and is not retried.")
        self._services.ask_to_stop(self._run)
        if self._request.scheduled:
            chains.pause(self._services, self._run)

    def _deadline(self) -> float:
        """The first GPU call sets it."""
        return self._services.read(f"deadline/{self._request.id}") or math.inf
