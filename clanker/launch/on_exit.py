"""--on-exit: the user's own command after the last session, such as one that stops the machine."""

import os
import subprocess
from contextlib import suppress

from clanker.errors import UsageError
from clanker.log import log
from clanker.processes import STOP_EXIT_CODES
from clanker.runs.reader import read_status
from clanker.storage.run import RunFolder
from clanker.streams import output_is_lost


def run_on_exit(command: str, folder: RunFolder, exit_code: int) -> int:
    """Returns the command's exit code. The outcome goes in variables, never into its text."""
    outcome, step = "paused" if exit_code in (0, *STOP_EXIT_CODES) else "failed", 0
    with suppress(UsageError):  # there may be no run yet
        status = read_status(folder)
        step = status.step
        if status.state == "finished" and outcome != "failed":
            outcome = "finished"
    variables = {
        "CLANKER_OUTCOME": outcome,
        "CLANKER_EXIT_CODE": str(exit_code),
        "CLANKER_RUN_DIR": str(folder.path.absolute()),
        "CLANKER_SAVED_STEP": str(step),
        "CLANKER_ON_EXIT": "",
    }
    log.info("Running --on-exit (%s): %s", outcome, command)
    output = subprocess.DEVNULL if output_is_lost() else None  # or its first line would end it
    code = subprocess.call(
        command,
        shell=True,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    if code:
        log.error("--on-exit ended with exit code %d. This machine may still be billing.", code)
    return code
