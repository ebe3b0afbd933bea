"""Put one run through many faults, and compare it with an uninterrupted one. Linux only.

Half the faults are SIGKILLs, each at a seeded random moment in a chosen phase of the trainer.
The others are closed terminals, pauses, hung ranks, full disks and Hub outages. The run lies on a
small tmpfs that is wiped now and then, and its mirror is the tests' loopback Hub.
"""

import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.reporting import parser, show
from clanker.run_folder.run import RunFolder
from tests.support.commands import ROOT, Command, Result, clanker, twin_flags
from tests.support.faults import SmallDisk, Terminal, descendants, pid_of_rank
from tests.support.hub import Hub
from tests.support.runs import documents, logged, write_jsonl

PHASES = ("restore", "step", "save", "upload")
SOFT_FAULTS = ("closed_terminal", "pause", "hung_rank", "full_disk", "hub_outage")
_REPO = "chaos/run"
_STEPS_PER_FAULT = 6
_WIPE_EVERY = 10
_BOX_SECONDS = 120
_SHORT_BOX_SECONDS = 40
_PAUSE_SECONDS = 3.0
_MOST_OVERRUN_SECONDS = 120
_LOSS_ROUNDING = 1e-6
# Micro-batches of half a step add up to the same bits on one rank and on two.
_SHAPE = ["--d-model", "64", "--d-ff", "256", "--seq-len", "64", "--micro-batch", "2"]


def instrument(trace: str, last_step: float, step_seconds: float = 0.0) -> None:
    """In the trainer: note each phase's start and end, slow the steps, and idle at `last_step`."""
    from clanker.hub_mirror import history, writing
    from clanker.training import assembly, saver, session

    def note(line: str) -> None:
        with Path(trace).open("a") as file:
            file.write(f"{line} {time.time()}\n")

    def watch(owner: Any, name: str, phase: str) -> None:
        original = getattr(owner, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            if name == "build_engine":
                note(f"resumed {arguments[0].counters.step}")
            while phase == "step" and arguments[0].counters.step >= last_step:
                time.sleep(1)
            note(f"enter {phase}")
            time.sleep(step_seconds if phase == "step" else 0)
            try:
                return original(*arguments, **options)
            finally:
                note(f"leave {phase}")

        setattr(owner, name, watched)

    watch(history.History, "newest_good", "restore")
    watch(assembly, "build_engine", "restore")
    watch(session.Session, "_step", "step")
    watch(saver.Saver, "_write", "save")
    watch(writing, "upload", "upload")


class Chaos:
    """Each fault is a method that runs one session, and says whether the fault met it."""

    def __init__(self, scratch: Path, disk: SmallDisk, faults: int, seed: int, store: str) -> None:
        self.scratch, self.disk, self.hub = scratch, disk, Hub(scratch)
        self.random, self.trace = random.Random(seed), scratch / "trace"
        self.run = RunFolder(disk.outside / "checkpoints/tiny")
        self.steps, self.limit = _STEPS_PER_FAULT * (faults + 1), 0
        corpus = write_jsonl(scratch / "corpus.jsonl", documents())
        self.command = ["launch", *twin_flags(corpus), *_SHAPE, "--steps", self.steps]
        self.mirror = ["--hf-repo", _REPO, "--hf-store", store, "--mirror-data"]
        self.faults: Counter[str] = Counter()
        self.landed: Counter[str] = Counter()
        self.seconds = dict.fromkeys(PHASES, 0.01)  # how long each phase last took
        self.broken_promises: list[str] = []
        self.wipes, self.box_end, self.worst_overrun = 0, 0.0, 0.0

    def one_fault(self, number: int, kind: str) -> None:
        on_disk = self.run.newest_good()
        surviving = max([on_disk.step if on_disk else 0, *self.hub.steps(_REPO)])
        self.limit = min(max(_STEPS_PER_FAULT * (number + 1), surviving + 4), self.steps - 1)
        self.trace.write_text("")
        if not getattr(self, kind)():
            kind = "missed"  # the session had ended, or its box left no room for a step
        self.faults[kind] += 1
        self.worst_overrun = max(self.worst_overrun, time.time() - self.box_end)
        for line in self.trace.read_text().splitlines():
            if line.startswith("resumed") and int(line.split()[1]) < surviving:
                self.broken_promises.append(f"{kind}: resumed below step {surviving}")
        if (number + 1) % _WIPE_EVERY == 0 and self.hub.steps(_REPO):
            for name in ("checkpoints", "data"):
                shutil.rmtree(self.disk.outside / name, ignore_errors=True)
            self.wipes += 1

    def kill(self) -> bool:
        phase = self.random.choice(PHASES)
        entry = 1 if phase == "upload" else self.random.randint(1, 2 if phase == "restore" else 3)
        life = self._start(hook=self._instrument(self.limit), upload_minutes=0)
        self._await(life, lambda: self._entries(phase) >= entry or self._is_idle())
        time.sleep(self.random.random() * self.seconds[phase])
        life.send(signal.SIGKILL)
        self._check("kill", life.wait(), [-signal.SIGKILL], uploaded=False)
        entered: dict[str, float] = {}
        for word, what, moment in map(str.split, self.trace.read_text().splitlines()):
            if word == "enter":
                entered[what] = float(moment)
            elif word == "leave" and what in entered:
                self.seconds[what] = float(moment) - entered.pop(what)
        self.landed.update(entered.keys())
        return True

    def closed_terminal(self) -> bool:
        with closing(Terminal()) as terminal:
            life = self._start_and_step(hook=terminal.hook)
        result = life.wait()
        self._check("closed_terminal", result, [0, 128 + signal.SIGHUP])
        return result.code != 0

    def pause(self) -> bool:
        life = self._start_and_step()
        life.send(signal.SIGSTOP)
        time.sleep(_PAUSE_SECONDS)
        met = life.process.is_alive()
        life.send(signal.SIGCONT)
        self._check("pause", life.wait(), [0])
        recent = logged(self.run.path, "seconds")[-self._entries("step") :]
        if max(seconds for _, seconds in recent) >= _PAUSE_SECONDS:
            self.broken_promises.append("pause: charged to the budget")
        return met

    def hung_rank(self) -> bool:
        """For every fourth, it is the time box that runs out and not the limit on a step."""
        by_the_box = self.faults["hung_rank"] % 4 == 3
        (self.scratch / "sitecustomize.py").write_text(
            f"import os, sys\nif os.getenv('RANK') == '0' and 'train' in sys.orig_argv:\n"
            f"    {self._instrument(step_seconds=0.3)}"
        )
        life = self._start(
            *(
                "--ranks",
                2,
                "--stop-at-step",
                self.limit,
                "--stall-minutes",
                60 if by_the_box else 0.1,
            ),
            box_seconds=_SHORT_BOX_SECONDS if by_the_box else _BOX_SECONDS,
            env={"PYTHONPATH": os.pathsep.join([str(self.scratch), str(ROOT)])},
        )
        if self._await(life, lambda: self._entries("step") >= 2):
            os.kill(pid_of_rank(life.process.pid, self.random.randrange(2)), signal.SIGSTOP)
        children = list(descendants(life.process.pid))
        result = life.wait(_BOX_SECONDS + 2 * _MOST_OVERRUN_SECONDS)
        self._check("hung_rank", result, [0, 1])
        time.sleep(1)
        if any(map(_is_alive, children)):
            self.broken_promises.append("hung_rank: a process was left behind")
        return result.code == 1

    def full_disk(self) -> bool:
        """Half the time, whatever the session frees is taken too."""
        life, relentless = self._start_and_step(), self.random.random() < 0.5
        met = life.process.is_alive()
        self.disk.fill()
        while relentless and life.process.is_alive():
            self.disk.fill()
            time.sleep(0.005)
        self._check("full_disk", life.wait(), [0, 1])
        self.disk.free()
        return met

    def hub_outage(self) -> bool:
        life, fault = self._start_and_step(hub_timeout=3), self.random.choice([503, 500, "hang"])
        ends_at, refused = time.time() + self.random.choice([2, 5, 1000]), []

        def answer(*_: object) -> object:
            if time.time() > ends_at:
                return None
            refused.append(fault)
            return fault

        self.hub.fault = answer
        result = life.wait()
        self.hub.fault = lambda *_: None
        self._check("hub_outage", result, [0, 1], uploaded=result.code == 0)
        if result.code and "clanker push" not in result.err:
            self.broken_promises.append("hub_outage: no advice")
        return bool(refused)

    def finish(self) -> dict[str, Any]:
        place = {"cwd": self.disk.path, "hook": self.disk.hook}
        clanker(*self.command, *self.mirror, env=self.hub.env(), **place).ok()
        clanker(*self.command, "--run", "twin", **place).ok()
        runs = [self.run, RunFolder(self.run.path.with_name("twin"))]
        ours, theirs = (run.checkpoints()[0].record.weights_sha256 for run in runs)
        losses, twin_losses = (logged(run.path) for run in runs)
        # Two ranks add their parts of the logged loss up in another precision than one does.
        gap = max(abs(loss / dict(twin_losses)[step] - 1) for step, loss in losses)
        return {
            "faults": dict(self.faults),
            "identical": ours == theirs,
            "same_losses": gap < _LOSS_ROUNDING and len(dict(losses)) == len(losses),
            "largest_loss_gap": gap,
            "steps_missing_from_metrics": len(twin_losses) - len(losses),
            "broken_promises": self.broken_promises,
            "worst_overrun_seconds": self.worst_overrun,
            "wipes": self.wipes,
            "steps": self.steps,
            "kills_landed_in": {phase: self.landed[phase] for phase in PHASES},
        }

    def _instrument(self, last_step: int = 10**9, step_seconds: float = 0.0) -> str:
        arguments = (str(self.trace), last_step, step_seconds)
        return f"from benchmarks.chaos import instrument; instrument{arguments!r}\n"

    def _start(
        self,
        *flags: object,
        hook: str = "",
        env: dict[str, str] | None = None,
        upload_minutes: float = 30,
        box_seconds: float = _BOX_SECONDS,
        hub_timeout: float = 20,
    ) -> Command:
        self.box_end = time.time() + box_seconds
        cadence = [
            "--ckpt-every",
            1,
            "--mirror-minutes",
            upload_minutes,
            "--hours",
            box_seconds / 3600,
        ]
        env = self.hub.env(timeout=hub_timeout) | (env or {})
        arguments = [*self.command, *self.mirror, *cadence, *flags]
        return Command(*arguments, env=env, cwd=self.disk.path, hook=self.disk.hook + hook)

    def _start_and_step(self, hook: str = "", hub_timeout: float = 20) -> Command:
        """A session that ends by itself. Returns at a random moment in its first steps."""
        hook += self._instrument(step_seconds=0.15)
        life = self._start("--stop-at-step", self.limit, hook=hook, hub_timeout=hub_timeout)
        self._await(life, lambda: self._entries("step") >= 1)
        time.sleep(0.3 * self.random.random())
        return life

    def _await(self, life: Command, condition: Callable[[], bool]) -> bool:
        while not condition() and life.process.is_alive():
            time.sleep(0.002)
        return life.process.is_alive()

    def _entries(self, phase: str) -> int:
        return self.trace.read_text().count(f"enter {phase}")

    def _is_idle(self) -> bool:
        """A phase may never come again, such as a save once the session's steps are used up."""
        lines, quiet_seconds = self.trace.read_text(), time.time() - self.trace.stat().st_mtime
        return (
            "resumed" in lines
            and lines.count("enter") == lines.count("leave")
            and quiet_seconds > 1
        )

    def _check(self, kind: str, result: Result, codes: list[int], uploaded: bool = True) -> None:
        newest, complaints = self.run.newest_good(), []
        if result.code not in codes or "Traceback" in result.err:
            complaints.append(f"{kind}: exit code {result.code}, or a traceback")
        if uploaded and newest and newest.step not in self.hub.steps(_REPO):
            complaints.append(f"{kind}: step {newest.step} was not uploaded")
        if complaints:
            print(*complaints, result.err, sep="\n", file=sys.stderr)
        self.broken_promises += complaints


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--faults", "--kills", type=int, default=200)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--store", choices=["repo", "bucket"], default="repo")
    asked = options.parse_args()
    soft = itertools.cycle(SOFT_FAULTS)
    kinds = [next(soft) if number % 2 else "kill" for number in range(asked.faults)]
    random.Random(asked.seed).shuffle(kinds)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        closing(SmallDisk(Path(scratch, "disk"))) as disk,
    ):
        chaos = Chaos(Path(scratch), disk, asked.faults, asked.seed, asked.store)
        for number, kind in enumerate(kinds):
            chaos.one_fault(number, kind)
            print(f"Fault {number + 1}: {dict(chaos.faults)}", file=sys.stderr)
        results = chaos.finish()
    show(results, asked.json)
    rarest_phase = min(results["kills_landed_in"].values())
    rarest_fault = min(chaos.faults[kind] for kind in SOFT_FAULTS)
    covered = asked.faults < 100 or min(rarest_phase, rarest_fault) >= asked.faults // 20
    in_time = results["worst_overrun_seconds"] < _MOST_OVERRUN_SECONDS
    sound = results["identical"] and results["same_losses"] and not results["broken_promises"]
    sys.exit(0 if sound and in_time and covered else 1)


if __name__ == "__main__":
    main()
