"""The child of a `HubProcess`. Each line of its input and of its output is JSON.

It reads [target, method, arguments], and answers with {"result": ...} or {"error": ...}. Meanwhile
it sends {"notice": ...}: that bytes have moved, that it waits, or that the token was refused.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from clanker.hub_client.client import request_policy
from clanker.hub_client.failures import causes, describe, is_full_quota, is_transient, status_of
from clanker.system.processes import stop_with_parent

_PROGRESS_SECONDS = 0.1  # between notices


def serve(targets: Mapping[str, object]) -> None:
    stop_with_parent()
    replies, lock = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1), threading.Lock()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no reply

    def send(**message: Any) -> None:
        with lock:
            replies.write(json.dumps(message) + "\n")

    policy = request_policy()
    policy.on_wait = lambda seconds: send(notice="wait", seconds=seconds)
    policy.on_refused_token = lambda: send(notice="refused token")
    _report_progress(lambda: send(notice="progress"))
    send(result="ready")
    for line in sys.stdin:
        target, method, arguments = json.loads(line)
        try:
            send(result=getattr(targets[target], method)(*arguments))
        except Exception as error:
            send(**_error_reply(error))


def _report_progress(report: Callable[[], None]) -> None:
    """The library's progress bar is the one thing that uploads and downloads of every kind tell."""
    from huggingface_hub.utils import tqdm

    update, reported_at = tqdm.update, 0.0

    def update_and_report(bar: Any, n: float | None = 1) -> Any:
        nonlocal reported_at
        if n and time.monotonic() - reported_at > _PROGRESS_SECONDS:
            reported_at = time.monotonic()
            report()
        return update(bar, n)

    tqdm.update = update_and_report


def _error_reply(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    detail = " ".join(f"{type(cause).__name__}: {cause}" for cause in causes(error))
    local = isinstance(error, OSError) and error.filename is not None
    unexplained = status is None and not local and not is_full_quota(detail)
    return {
        "error": str(error) if local else describe(error),
        "detail": detail,
        "status": status,
        "is_transient": is_transient(error) if status else unexplained,
    }
