"""`tiny` goes from torch to XLA and back, beside a twin that stays on torch.

On the way it loses its disk twice, is killed, and is rolled back, and its mirror is the tests'
loopback Hub. Then it trains in bf16, on XLA with one seed and on torch with three.
"""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.reporting import parser, show
from benchmarks.trial import prepare_corpus
from clanker.sizes import SIZES
from tests.support.commands import KILL, WAIT_FOR_SAVES, Command, Result, before_call, clanker
from tests.support.hub import Hub
from tests.support.runs import status

XLA_STEP = "clanker.training.engines.xla.engine:XlaEngine.step"
_WRECK_AFTER_STEP_17 = """
from clanker.training.session import Session
step = Session._step
def wrecking(self):
    step(self)
    if self.counters.step == 17 and not self._rollbacks:
        if hasattr(self.engine, 'steps'):
            weights = self.engine._state.weights
            weights.update({name: -40 * each for name, each in weights.items()})
        else:
            for weight in self.engine.state().weights.values(): weight.mul_(-40)
Session._step = wrecking
"""


def on_chips(count: int, *arguments: Any, env: Any = None, hook: str = "") -> Result:
    env = {"JAX_NUM_CPU_DEVICES": str(count), **(env or {})}
    return Command(*arguments, "--device", "xla", env=env, hook=hook).wait(3600)


def there_and_back(train: list[Any], steps: int, run: Path, twin: Path, hub: Hub) -> str:
    """Train both runs, and give what was logged on XLA."""
    train = [*train, "--steps", steps, "--ckpt-every", 5, "--precision", "fp32", "--device", "cpu"]
    wreck = WAIT_FOR_SAVES + _WRECK_AFTER_STEP_17
    Command(*train, "--ckpt-dir", twin, hook=wreck).wait(3600).ok()
    train += ["--ckpt-dir", run, "--hf-repo", "you/name", "--mirror-minutes", 0]
    clanker(*train, "--stop-at-step", 6, env=hub.env()).ok()
    shutil.rmtree(run)
    kill = WAIT_FOR_SAVES + before_call(XLA_STEP, f"if calls == 7: {KILL}")
    killed = on_chips(3, *train, hook=kill, env=hub.env())
    resumed = on_chips(2, *train, "--stop-at-step", steps - 1, hook=wreck, env=hub.env()).ok()
    shutil.rmtree(run)
    clanker(*train, env=hub.env()).ok()
    if killed.code == 0 or "back to step 15" not in resumed.err:
        raise RuntimeError(f"A fault did not land:\n{killed.err}{resumed.err}")
    return killed.err + resumed.err


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--corpus", type=Path, required=True, help="with train/ and validation/")
    options.add_argument("--steps", type=int, default=60)
    asked = options.parse_args()
    with tempfile.TemporaryDirectory() as name, closing(Hub(Path(name))) as hub:
        scratch, steps = Path(name, "runs"), asked.steps
        prepare_corpus(asked.corpus, scratch / "data", SIZES["tiny"].vocab_size)
        train = ["train", "--size", "tiny", "--data-dir", scratch / "data", "--val-every", steps]
        there_and_back(train, steps, scratch / "moved", scratch / "twin", hub)
        train += ["--steps", steps, "--precision", "bf16", "--ckpt-dir"]
        on_chips(2, *train, scratch / "xla_bf16_seed_0", "--seed", 0).ok()
        for seed in range(3):
            run = scratch / f"torch_bf16_seed_{seed}"
            Command(*train, run, "--seed", seed, "--device", "cpu").wait(3600).ok()
        runs = sorted(each.parent for each in scratch.glob("*/metrics.jsonl"))
        show({run.name: status(run).val_nelbo for run in runs}, asked.json)


if __name__ == "__main__":
    main()
