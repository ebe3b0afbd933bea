"""Whether Modal would give the workspace a GPU: an app declares one, and starts no container.

Modal's client runs no app while modal_app.py is being imported, which is when the answer is needed.
So this module runs as a script of its own, and prints the words of any refusal.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import modal

from clanker.cloud.calls import billing_error

_CHECKOUT = Path(__file__).parents[2]
_TIMEOUT_SECONDS = 120


def check_billing(app_name: str, gpu: str | None) -> None:
    """Raises BillingError. Any other trouble is left for the real call to report."""
    command = [sys.executable, "-m", __name__, f"{app_name}-billing-check", gpu or ""]
    with suppress(subprocess.TimeoutExpired):
        script = subprocess.run(
            command, cwd=_CHECKOUT, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        if refusal := billing_error(script.stdout.decode(errors="replace")):
            raise refusal


def _never_called() -> None:
    """Modal judges a function's GPU when the function is declared."""


def _declare(app_name: str, gpu: str) -> None:
    image = modal.Image.debian_slim(python_version="3.11")  # the first layer of the real image
    app = modal.App(app_name, image=image, include_source=False)
    app.function(gpu=gpu or None)(_never_called)
    try:
        with app.run():
            pass
    except modal.Error as error:
        print(error)


if __name__ == "__main__":
    _declare(*sys.argv[1:])
