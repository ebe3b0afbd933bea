"""The process of one tracker. It reads a line about the run, and then a line of values a step.

All that it writes to standard output is why it gave up.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from clanker.errors import summary_of
from clanker.system.processes import stop_with_parent

Line = dict[str, Any]


def _tensorboard(run: Line, steps: Iterator[Line]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides the steps that a killed session charted and no checkpoint kept.
    with SummaryWriter(f"{run['folder']}/tensorboard", purge_step=run["first_step"]) as writer:
        for values in steps:
            step = values.pop("step")
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()


def _wandb(run: Line, steps: Iterator[Line]) -> None:
    import wandb

    chart = wandb.init(
        id=run["id"],
        name=run["name"],
        resume="allow",
        dir=run["folder"],
        config=run["recipe"],
        settings=wandb.Settings(console="off", silent=True),
    )
    chart.define_metric("*", step_metric="train_step")  # its own step can never go back
    for values in steps:
        chart.log({"train_step": values.pop("step"), **values})
    chart.finish()


def serve(name: str) -> None:
    stop_with_parent()
    reply = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no reply
    lines = map(json.loads, sys.stdin)
    try:
        (_tensorboard if name == "tensorboard" else _wandb)(next(lines), lines)
    except ImportError:
        os.write(reply, f"install it with `pip install {name}`".encode())
    except Exception as error:
        os.write(reply, summary_of(error).encode(errors="replace"))
    os._exit(0)  # a client's exit hooks may wait for its server without end


if __name__ == "__main__":
    serve(sys.argv[1])
