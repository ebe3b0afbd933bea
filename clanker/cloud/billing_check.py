"""Whether Modal would give the workspace a GPU: an app declares one, and starts no container.

Modal's client runs no app while modal_app.py is being imported, which is when the answer is needed.
So this module runs as a script of its own, and prints the words of any refusal.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from clanker.cloud.adapter import declare_gpu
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


if __name__ == "__main__":
    print(declare_gpu(*sys.argv[1:]))
