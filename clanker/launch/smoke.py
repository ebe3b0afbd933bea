"""--smoke: a few real steps of the real size, in a folder of their own that is then removed."""

import os
import shutil
import statistics
import subprocess
from dataclasses import replace

from clanker.console.log import counted, format_bytes
from clanker.devices.fallbacks import describe_fallbacks
from clanker.errors import ClankerError
from clanker.hub_mirror import writing
from clanker.hub_mirror.options import NO_MIRROR, MirrorOptions
from clanker.launch.launcher import run_folder
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.options import to_arguments, unset_variables
from clanker.planning.measured import keep_smoke_results
from clanker.recipe.files import read_recipe
from clanker.recipe.options import BudgetOptions
from clanker.run_folder.checkpoint import RECIPE_FILE
from clanker.run_folder.lookup import SMOKE_FOLDER
from clanker.run_folder.measured_speed import read_speed
from clanker.run_folder.metrics import of_kind, read_metrics
from clanker.run_folder.records import MirrorTarget
from clanker.run_folder.run import METRICS_FILE, RunFolder
from clanker.system.processes import spawn, supervise

_STEPS = 10
_SCALE = 0.005  # a later, larger prep reuses this one's tokenizer


def run_smoke(options: LaunchOptions, machine: MachineOptions) -> int:
    folder = run_folder(options, machine)
    stored = folder.record()
    target = options.train.mirror.target(stored.mirror if stored else None)
    if target is not None:
        writing.check_access(target)
    scratch = RunFolder(folder.path.parent / SMOKE_FOLDER / folder.path.name)
    if stored is None:
        options = replace(options, prep=replace(options.prep, scale=_SCALE))
    train = replace(
        options.train, budget=BudgetOptions(steps=_STEPS), mirror=MirrorOptions(NO_MIRROR)
    )
    machine = replace(machine, smoke=None, runs_root=scratch.path.parent)
    cache = folder.compile_cache()  # the real run's, which then compiles less
    caches = {"TORCHINDUCTOR_CACHE_DIR": cache / "inductor", "TRITON_CACHE_DIR": cache / "triton"}
    caches["JAX_COMPILATION_CACHE_DIR"] = cache / "jax"
    env = {name: os.environ.get(name, str(path)) for name, path in caches.items()}
    env |= unset_variables(LaunchOptions, MachineOptions)
    shutil.rmtree(scratch.path, ignore_errors=True)
    try:
        if stored is not None:  # the run's own recipe and data, without its checkpoints
            scratch.path.mkdir(parents=True)
            scratch.establish(
                replace(stored, mirror=None), (folder.path / RECIPE_FILE).read_bytes()
            )
        halves = [(_STEPS // 2, 0), (None, _STEPS)]  # the second loads what the first saved
        for stop, val_every in halves[:1] if machine.prepare_only else halves:
            session = replace(train.session, stop_at_step=stop, val_every=val_every)
            each = replace(options, run=folder.path.name, train=replace(train, session=session))
            arguments = ["launch", *to_arguments(each), *to_arguments(machine)]
            # Its closing advice is about a folder that is removed, so it is not shown.
            if code := supervise([spawn(arguments, env=env, stdout=subprocess.DEVNULL)]):
                return code
        if not machine.prepare_only:
            print(_verdict(scratch, target))
            if read_recipe(scratch.path / RECIPE_FILE).drafter:
                print(_break_even(scratch, train.session.device, env))
            keep_smoke_results(scratch.path, folder.path.parent)
        return 0
    finally:
        shutil.rmtree(scratch.path, ignore_errors=True)


def _break_even(scratch: RunFolder, device: str | None, env: dict[str, str]) -> str:
    """A round costs the same whatever the drafter has learned."""
    arguments = ["eval", "--speed", "--limit=3", *([f"--device={device}"] if device else [])]
    supervise([spawn([*arguments, "--", str(scratch.path)], env=env, stdout=subprocess.DEVNULL)])
    if (speed := read_speed(scratch.path, scratch.checkpoints()[0].record.weights_sha256)) is None:
        return "What a round of drafting costs could not be timed: see above."
    return (
        f"On {speed.hardware}, a round with {counted(speed.drafts, 'draft')} costs as much as "
        f"{speed.break_even:.2f} plain steps in transformers. So the drafter breaks even at "
        f"{speed.break_even:.2f} tokens a pass, and gains only above that."
    )


def _verdict(scratch: RunFolder, target: MirrorTarget | None) -> str:
    events = read_metrics(scratch.path / METRICS_FILE)
    steps = of_kind(events, "step")
    if len(steps) < _STEPS or not of_kind(events, "validation") or any(s["skipped"] for s in steps):
        raise ClankerError("The smoke run did not get through its steps and validation: see above.")
    last = steps[-3:]
    figures = [f"{statistics.median(step['tokens_per_second'] for step in last):,.0f} tokens/s"]
    if "mfu" in last[-1]:
        figures.append(f"MFU {statistics.median(step['mfu'] for step in last):.0%}")
    figures.append(f"peak memory {format_bytes(max(step['memory_bytes'] for step in steps))}")
    mirror = f", and {target.repo} can be written" if target else ""
    fallbacks = {kind: why for step in steps for kind, why in step.get("fallbacks", {}).items()}
    verdict = (
        f"The smoke run passed: {_STEPS} steps, a save, a load and a validation{mirror}. "
        f"Measured: {', '.join(figures)}."
    )
    return "\nWarning: ".join([verdict, *describe_fallbacks(fallbacks)])
