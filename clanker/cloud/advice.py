"""What a container prints, put in terms that hold on the user's own machine.

The container runs the commands of a rented box, whose messages name `clanker ...` commands and
paths under the volumes' mount. On Modal a mount is a link, so a resolved path lies elsewhere.
"""

import os
import re
from dataclasses import dataclass

PROGRAM = "modal run modal_app.py"
LISTING_ADVICE = f"`{PROGRAM} list` shows the runs, and --run names one."
_SAME_VERBS = "eval|export|push|sample|serve|status"


@dataclass(frozen=True)
class Advice:
    root: str  # under which the volumes are mounted
    app_name: str
    run: str

    def command(self, verb: str) -> str:
        return f"{PROGRAM} {verb} --run {self.run}"

    def translate(self, text: str) -> str:
        for mount in (f"{self.root}/checkpoints", f"{self.root}/data"):
            text = text.replace(os.path.realpath(mount), mount)
        root, run = re.escape(self.root), self.run
        folder = rf"(?:{root}/checkpoints/{re.escape(run)}|RUN)(?![\w/-])"
        download = f"{self.command('download')} --whole"
        for pattern, replacement in (
            (rf"\bclanker ({_SAME_VERBS})(?: {folder}|(?=`| --))", self.command(r"\1")),
            (rf"\bclanker (\w+) {folder}", rf"{download} && clanker \1 checkpoints/{run}"),
            (r"(?<=`)(?:clanker (?:launch|train)|python a100_train\.py)\b", PROGRAM),
            (r"(?<=`)clanker prep\b", f"{PROGRAM} prep"),
            (rf"(?<![\w/]){root}/(checkpoints|data)\b/?", rf"{self.app_name}-\1:/"),
        ):
            text = re.sub(pattern, replacement, text)
        return text
