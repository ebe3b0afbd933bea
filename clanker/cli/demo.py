"""`clanker demo`."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from clanker.cli.subcommand import command_of
from clanker.console.log import log, printable
from clanker.options import PATH, POSITIVE, option
from clanker.system.processes import spawn, supervise


@dataclass(frozen=True)
class DemoOptions:
    out: Path = option("The folder for its data and its run.", PATH, default=Path("clanker-demo"))
    minutes: float = option("Minutes of training steps.", POSITIVE, default=2.5)


@command_of(DemoOptions, example="clanker demo")
def command(options: DemoOptions) -> int:
    """The whole product on a CPU, offline: prep, two sessions, a score, a sample and a report."""
    out, seconds = options.out, 60 * options.minutes
    number = next(n for n in range(1, 10**6) if not (out / "checkpoints" / f"demo-{n}").exists())
    data, run = f"{out}/data", f"{out}/checkpoints/demo-{number}"
    train = ["train", f"--data-dir={data}", f"--ckpt-dir={run}", "--device=cpu"]
    recipe = ["--size=tiny", f"--budget-hours={seconds / 3600:.4g}", "--val-every=50"]
    for arguments in (
        ["prep", f"--out-dir={data}", "--source=builtin:python", "--vocab-size=4096"],
        [*train, *recipe, f"--hours={(seconds / 2 + 10) / 3600:.4g}"],
        [*train, "--val-every=50"],
        ["eval", "--max-tokens=65536", "--device=cpu", "--", run],
        ["sample", "--prompt=def parse(self, text):\n", "--max-new-tokens=64", "--", run],
        ["report", f"--out={out}/report.html", "--", run],
    ):
        log.info("$ clanker %s", shlex.join(arguments))
        # The user's own settings, a mirror above all, are not meant for this run.
        unset = {n: "" for n in os.environ if n.startswith("CLANKER_")}
        if code := supervise([spawn(arguments, env=unset)]):
            return code
    print(
        printable(
            "To watch it denoise in a browser, and have it fill gaps:\n"
            f"  {shlex.quote(sys.executable)} -m pip install -e '.[serve]'\n"
            f"  {shlex.join([sys.executable, '-m', 'clanker', 'chat', '--web', run])}"
        )
    )
    return 0
