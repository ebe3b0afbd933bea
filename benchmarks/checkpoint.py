"""Save and load a real size's state on the CPU: seconds, stall and extra memory.

For 08b it needs 18 GB of memory and 15 GB of disk.
"""

import math
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.reporting import memory_bytes, parser, reset_peak_memory, show
from clanker.data.options import PrepOptions
from clanker.devices.probe import Gpus
from clanker.prep.prepare import PrepJob, prepare
from clanker.recipe.budget import Counters
from clanker.recipe.options import RecipeOptions
from clanker.run_control.given_data import GivenData
from clanker.run_control.opening import OpenRun, open_run
from clanker.run_control.options import SessionOptions, TrainOptions
from clanker.run_control.request import SessionRequest
from clanker.run_folder.records import CheckpointRecord
from clanker.run_folder.run import RunFolder
from clanker.sizes import SIZES
from clanker.training.engines.pytorch.engine import build_engine
from clanker.training.ranks import Ranks
from clanker.training.saver import Saver

_ON_CPU = (SessionOptions(), "cpu", Ranks())


def new_run(scratch: Path, size: str) -> OpenRun:
    data = prepare(scratch / "data", PrepJob(PrepOptions().with_defaults("builtin:python", 300)))
    folder = RunFolder(scratch / "run")
    folder.path.mkdir()
    options = TrainOptions(RecipeOptions(size=size), session=SessionOptions(device="cpu"))
    run = open_run(SessionRequest(options, folder, GivenData(data.path), Gpus(), math.inf))
    meta = replace(data.meta, vocab_size=SIZES[size].vocab_size)
    return replace(run, record=replace(run.record, data=meta))


def measure_saves(run: OpenRun) -> dict[str, Any]:
    """The first save also has to touch the pages of its copy."""
    engine = build_engine(run, *_ON_CPU)
    saver, lineage, results = Saver(run, engine, b"{}", None), run.head, {}
    state_bytes = sum(tensor.nbytes for _, tensor in engine.state())
    reset_peak_memory()
    before = memory_bytes("VmRSS")
    for step, name in enumerate(("first_save", "save"), start=1):
        lineage, began = lineage.next("0" * 8), time.perf_counter()
        place = (lineage, Counters(step), run.budget_schedule, "diffusion", False)
        saver.save(CheckpointRecord(run.record, *place, "", {}))  # type: ignore[arg-type]
        results[f"{name}_stall_seconds"] = time.perf_counter() - began
        saver.wait()
        results[f"{name}_seconds"] = time.perf_counter() - began
    saver.close()
    extra = (memory_bytes() - before) / state_bytes
    return {"state_bytes": state_bytes, **results, "save_extra_copies": extra}


def measure_load(run: OpenRun, state_bytes: int) -> dict[str, float]:
    for path in run.folder.path.glob("step-*/*"):  # so that it is read from the disk
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    reset_peak_memory()
    began = time.perf_counter()
    checkpoint = run.folder.newest_good()
    verified = time.perf_counter()
    engine = build_engine(replace(run, checkpoint=checkpoint), *_ON_CPU)
    results = {
        "verify_seconds": verified - began,
        "load_seconds": time.perf_counter() - verified,
        "load_extra_copies": (memory_bytes() - memory_bytes("VmRSS")) / state_bytes,
    }
    del engine
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--size", choices=list(SIZES), default="08b")
    asked = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = new_run(Path(scratch), asked.size)
        saves = measure_saves(run)
        show(saves | measure_load(run, saves["state_bytes"]), asked.json)


if __name__ == "__main__":
    main()
