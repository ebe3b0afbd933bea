"""How much sooner `tiny` reaches the bound that the usual way ends on.

The baseline's learning rate is swept on shorter runs. Ours trains to the end of several budgets,
each with its own decay, and the shortest that reaches the baseline's bound counts.
"""

import math
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

import clanker
from benchmarks.baseline import Baseline
from benchmarks.reporting import parser, show
from benchmarks.trial import CPU, bound, prepare_corpus
from clanker.data.folder import DataFolder
from clanker.evaluation.bound import Exam
from clanker.inference.loading import network_config
from clanker.model import Network
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.reporting.charts import Line, line_chart
from clanker.storage.run import RunFolder
from clanker.storage.tensors import load_into, named_weights
from clanker.training.rows import read_row

_RECIPE = new_recipe(RecipeOptions("tiny"))
_RATES = (1e-3, 3e-3, 1e-2)
_SWEEP_SHARE = 0.2
_SPEEDUPS = (40, 20, 14, 10, 7, 5, 3, 2, 1)
_WARMUP = 0.02


def train_baseline(data: DataFolder, lr: float, seconds: float) -> Network:
    torch.manual_seed(0)
    ids, stream = (data.meta.vocab_size, data.meta.mask_id), data.stream("train")
    baseline, row, began = Baseline(_RECIPE.model, *ids, CPU), 0, time.perf_counter()
    while (progress := (time.perf_counter() - began) / seconds) < 1:
        rows = [read_row(stream, row + n, _RECIPE.seq_len, 0)[0] for n in range(_RECIPE.batch)]
        scale = min(progress / _WARMUP + 0.01, (1 + math.cos(math.pi * progress)) / 2)
        baseline.step(torch.from_numpy(np.stack(rows)), lr * scale, _RECIPE.batch)
        row += _RECIPE.batch
    network = Network.empty(network_config(_RECIPE.model, *ids), CPU)
    load_into(named_weights(network), baseline.model.state_dict().items(), "The baseline")
    return network


def train_ours(data: DataFolder, run: Path, seconds: float) -> tuple[Network, float]:
    """And the seconds that its steps really took."""
    clanker.train(
        data.path, run, size="tiny", budget_hours=seconds / 3600, val_every=0, device="cpu"
    )
    spent = RunFolder(run).checkpoints()[0].record.counters.seconds
    return clanker.load(run, device="cpu").network, spent


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--corpus", type=Path, required=True, help="with train/ and validation/")
    options.add_argument("--minutes", type=float, default=20, help="of the baseline")
    options.add_argument("--max-tokens", type=int, default=2**18, help="to score")
    options.add_argument("--plot", type=Path, help="write an SVG of the bound by training time")
    asked = options.parse_args()
    seconds = 60 * asked.minutes
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        data = prepare_corpus(asked.corpus, Path(scratch, "data"), 4096)
        held_out = data.stream("val").documents()
        exam = Exam.of(held_out, _RECIPE.seq_len, asked.max_tokens, data.meta.mask_id)
        sweep = {lr: bound(train_baseline(data, lr, _SWEEP_SHARE * seconds), exam) for lr in _RATES}
        target = bound(train_baseline(data, min(sweep, key=lambda lr: sweep[lr]), seconds), exam)
        speedup, bounds = None, {}
        for factor in _SPEEDUPS:
            network, spent = train_ours(data, Path(scratch, str(factor)), seconds / factor)
            bounds[round(spent, 1)] = nelbo = bound(network, exam)
            if nelbo <= target:
                speedup = seconds / spent
                break
    if asked.plot:
        usual = [(_SWEEP_SHARE * seconds, min(sweep.values())), (seconds, target)]
        lines = [Line("the usual way", usual, 1), Line("tiny", list(bounds.items()))]
        title = "The bound at the end of a run, nats per token"
        asked.plot.write_text(line_chart(title, lines, "seconds", log_x=True, legend=True))
    results = {"speedup": speedup, "baseline_nelbo": target, "baseline_sweep": sweep}
    show(results | {"baseline_seconds": seconds, "nelbo_by_seconds": bounds}, asked.json)


if __name__ == "__main__":
    main()
