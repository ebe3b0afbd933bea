"""The verb `stop`: ask a session to save and stop, and end it by force if it does not."""

import time
from functools import partial

from clanker.cloud.services import CloudServices
from clanker.console.log import format_duration, log
from clanker.errors import ClankerError

_ABSENT_BEATS = 2  # for which nothing holds the run, before we take it that nothing will save


def stop_session(services: CloudServices, run: str, most_seconds: float) -> str:
    """Returns once the session's calls have ended, and says how."""
    began = present_at = time.time()
    writer, last_beat = services.writer_lease(run), None
    log.info("%s will save and stop. Waiting %s at most.", run, format_duration(most_seconds))
    while services.is_alive(run):
        services.ask_to_stop(run)  # again, since a session that only now begins clears it
        beat = services.retrying(writer.last_beat)
        # A heartbeat that moves shows life even where this machine's clock is wrong.
        if beat != last_beat or services.retrying(writer.is_held):
            present_at, last_beat = time.time(), beat
        if time.time() - began >= most_seconds:
            _cancel_calls(services, run)
            return f"{run} did not stop in time, and was ended by force. Its last save stands."
        absent = time.time() - present_at > _ABSENT_BEATS * writer.beat_seconds
        if absent and services.unfinished_calls(run):
            _cancel_calls(services, run)
            return f"No trainer of {run} answered, so its calls were ended. Its last save stands."
        time.sleep(writer.beat_seconds / 5)
    return f"{run} has stopped."


def _cancel_calls(services: CloudServices, run: str) -> None:
    if not (calls := services.unfinished_calls(run)):
        raise ClankerError(
            f"{run} was asked to stop, but no call of it is on record that could be ended by "
            "force. If it goes on, find its app with `modal app list` and `modal app stop` that."
        )
    for call in calls:
        services.retrying(partial(services.calls.cancel, call))
