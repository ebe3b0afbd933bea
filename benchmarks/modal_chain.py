"""Run a chain on the loopback Modal through seeded faults, and compare it with an undisturbed run.

The clients, the container runtime and the training are real. The first session is cut short by
--max-dollars, which is then raised so that the chain can finish. Later sessions end after a number
of steps, as their time box would at a fixed speed, so a busy machine runs the same scenario. The
cost is taken from the server's own record of each container's life, and not from the run's ledger.
"""

import math
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from benchmarks.reporting import parser, show
from clanker.cloud.ledger import Ledger
from clanker.devices.gpu_specs import DEFAULT_GPU
from clanker.planning.modal_hardware import PREP_HARDWARE, Hardware
from tests.support.commands import clanker, twin_flags
from tests.support.hub import Hub
from tests.support.modal_server import ModalServer
from tests.support.runs import documents, last_step, status, write_jsonl

FAULTS = (
    "short outage",
    "long outage",
    "crash",
    "preemption",
    "killed container",
    "killed coordinator",
    "hub outage",
    "hub rate limit",
)
_REPO = "chaos/chain"
_BOX_SECONDS = 240
_FIRST_LIMIT_SECONDS = 140  # of GPU time
_STEP_SECONDS = (4.0, 0.7)  # under the first limit, which must run out, and then under the second
_STEPS_PER_SESSION = 30
_TICK_SECONDS = 30
_MOST_DELAY_SECONDS = 5
_MOST_SECONDS = 3600
_RATES = {
    "train": Hardware.with_gpu(DEFAULT_GPU).dollars_per_hour,
    "prepare": PREP_HARDWARE.dollars_per_hour,
}
# Runs first in each of a container's processes. Each session has a deadline of its own.
_HOOK = f"""
import fcntl, pathlib, sys, time
here = pathlib.Path(__file__).parent
fcntl.flock = lambda *_: None  # as on a volume
def audit(event, args):
    if event == "open" and str(args[0]).endswith("metrics.jsonl") and args[1] == "a":
        time.sleep(float((here / "step-seconds").read_text()))
sys.addaudithook(audit)
for word in [word for word in sys.argv if word.startswith("--deadline=1") and "launch" in sys.argv]:
    (here / word).touch()
    sessions = len(list(here.glob("--deadline=*")))
    sys.argv.append(f"--stop-at-step={{sessions * {_STEPS_PER_SESSION}}}")
"""


class Faults:
    """Each strikes a random moment after a random step, or as soon after as it has a victim."""

    def __init__(self, modal: ModalServer, hub: Hub, steps: int, rounds: int, seed: int) -> None:
        self._modal, self._hub, self._random = modal, hub, random.Random(seed)
        kinds = [kind for _ in range(rounds) for kind in self._random.sample(FAULTS, len(FAULTS))]
        due_steps = sorted(self._random.uniform(0, 0.85 * steps) for _ in kinds)
        self._planned, self._due_at = deque(zip(due_steps, kinds, strict=True)), math.inf
        self.landed: Counter[str] = Counter()

    def strike_if_due(self) -> None:
        if not self._planned:
            return
        step, kind = self._planned[0]
        if self._due_at == math.inf and last_step(self._modal.root / "checkpoints/mine") >= step:
            self._due_at = time.time() + self._random.uniform(0, _MOST_DELAY_SECONDS)
        if time.time() >= self._due_at and self._strike(kind):
            self.landed[kind] += 1
            self._planned.popleft()
            self._due_at = math.inf

    def _strike(self, kind: str) -> bool:
        modal, hub = self._modal, self._hub
        if kind in ("short outage", "long outage"):
            modal.go_down(3 if kind == "short outage" else 12)  # the lease lasts 8 s
        elif kind == "hub outage":
            ends_at = time.time() + 10
            hub.fault = lambda *_: 503 if time.time() < ends_at else None
        elif kind == "hub rate limit":
            hub.limited_until = time.time() + 8
        else:
            return self._harm_container(kind)
        return True

    def _harm_container(self, kind: str) -> bool:
        modal = self._modal
        calls = modal.named("coordinate" if kind == "killed coordinator" else "train")
        if not calls or calls[-1].output or len(calls[-1].spans) == calls[-1].starts:
            return False
        if kind == "crash":
            return self._abort_trainer(modal.family(calls[-1]))
        (modal.preempt if kind == "preemption" else modal.kill)(calls[-1])
        return True

    @staticmethod
    def _abort_trainer(family: list[int]) -> bool:
        for pid in reversed(family):
            with suppress(OSError):
                if b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes():
                    os.kill(pid, signal.SIGABRT)
                    return True
        return False


def run_until_ended(modal: ModalServer, faults: Faults) -> str:
    """Tick as the schedule would, also while a session is alive. Returns why the chain ended."""
    began = ticked_at = time.time()
    while not (ended := modal.chain("mine").get("ended")) or not modal.is_idle():
        if time.time() - began > _MOST_SECONDS:
            raise TimeoutError(f"The chain did not end.\n{modal.logs()}")
        if not ended:
            faults.strike_if_due()
            if time.time() - ticked_at > (2 if modal.is_idle() else _TICK_SECONDS):
                modal.tick()
                ticked_at = time.time()
        time.sleep(0.25)
    return ended


def billed_dollars(modal: ModalServer) -> float:
    return sum(
        (end - start) / 3600 * rate
        for name, rate in _RATES.items()
        for call in modal.named(name)
        for start, end in call.spans
    )


def measure(scratch: Path, sessions: int, rounds: int, seed: int) -> dict[str, Any]:
    corpus = write_jsonl(scratch / "corpus.jsonl", documents())
    steps = sessions * _STEPS_PER_SESSION
    flags = [*twin_flags(corpus), "--run", "mine", "--steps", steps]
    clanker("launch", *flags, cwd=scratch).ok()
    (scratch / "hooks").mkdir()
    (scratch / "hooks/sitecustomize.py").write_text(_HOOK)
    flags += ["--hours", _BOX_SECONDS / 3600, "--ckpt-every", 5]
    flags += ["--hf-repo", _REPO, "--mirror-minutes", 0.25]
    paid_seconds = (_FIRST_LIMIT_SECONDS, (sessions + 2) * _BOX_SECONDS)
    limits = [round(_RATES["train"] * seconds / 3600, 4) for seconds in paid_seconds]
    with closing(Hub(scratch)) as hub, closing(ModalServer(scratch / "modal")) as modal:
        modal.extra_env |= {**hub.env(timeout=10), "PYTHONPATH": str(scratch / "hooks")}
        run, faults = modal.root / "checkpoints/mine", Faults(modal, hub, steps, rounds, seed)
        modal.run(verb=("deploy",)).ok()
        endings, billed, counted = [], [], []
        for limit, pace, extra in zip(limits, _STEP_SECONDS, ([], ["--resume"]), strict=True):
            (scratch / "hooks/step-seconds").write_text(str(pace))
            modal.down_until, hub.limited_until, hub.fault = 0.0, 0.0, lambda *_: None
            modal.run("chain", *flags, "--max-dollars", limit, *extra).ok()
            endings.append(run_until_ended(modal, faults))
            billed.append(round(billed_dollars(modal), 4))
            counted.append(round(Ledger(run.parent, "mine").account().spent, 4))
        same = status(run).weights_sha256 == status(scratch / "checkpoints/mine").weights_sha256
        calls = modal.named("train")
        results = {
            "sessions": len(modal.named("coordinate")),
            "gpu_calls": len(calls),
            "gpu_containers": sum(call.starts for call in calls),
            "faults": dict(faults.landed),
            "most_gpu_calls_at_once": modal.most_gpu_calls_at_once(),
            "most_gpu_containers_at_once": modal.most_gpu_containers_at_once(),
            "max_dollars": limits,
            "billed_dollars": billed,
            "ledger_dollars": counted,
            "endings": [ending.partition(":")[0] for ending in endings],
            "same_weights": same,
            "mirrored_step": max(hub.steps(_REPO), default=None),
        }
        within = all(dollars <= limit for dollars, limit in zip(billed, limits, strict=True))
        met_limit = "spending limit" in endings[0]
        alone = results["most_gpu_calls_at_once"] == 1
        long_enough = len(modal.named("coordinate")) >= sessions
        passed = same and within and met_limit and alone and long_enough
        if not passed:
            timeline = [f"{call.created_at} to {call.ended_at}: {call.spans}" for call in calls]
            print(modal.logs(), *timeline, sep="\n", file=sys.stderr)
    return {**results, "passed": passed}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--sessions", type=int, default=5, help="the fewest that the run needs")
    arguments.add_argument("--rounds", type=int, default=2, help="of one fault of each kind")
    arguments.add_argument("--seed", type=int, default=0)
    asked = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(Path(scratch), asked.sessions, asked.rounds, asked.seed)
    show(results, asked.json)
    sys.exit(not results["passed"])


if __name__ == "__main__":
    main()
