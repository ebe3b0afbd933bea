"""The commands that messages suggest, written for the machine on which they will be typed.

What a container on Modal prints is read on the user's own machine, which does not have the run.
"""

import os
import shlex
from pathlib import Path

ON_MODAL_VARIABLE = "_CLANKER_ON_MODAL"
MODAL_RUN = "modal run modal_app.py"
_VERBS_ON_MODAL = ("eval", "export", "push", "sample", "serve", "status")


def program() -> str:
    return MODAL_RUN if os.environ.get(ON_MODAL_VARIABLE) else "clanker"


def run_command(verb: str, run_folder: Path) -> str:
    if not os.environ.get(ON_MODAL_VARIABLE):
        return shlex.join(["clanker", verb, str(run_folder)])
    run = run_folder.name
    if verb in _VERBS_ON_MODAL:
        return modal_command(verb, run)
    return f"{modal_command('download', run)} --whole && clanker {verb} checkpoints/{run}"


def modal_command(verb: str, run: str) -> str:
    return f"{MODAL_RUN} {verb} --run {run}"
