"""The engine on JAX beside torch's, on eight virtual CPU devices and with splash interpreted.

Both take the same steps of a small model. Errors are relative, and are those of the worst tensor.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import torch

from benchmarks.reporting import parser, show
from benchmarks.workload import Workload
from clanker.devices.kernel_choice import DTYPES
from clanker.model import Kernels, Network
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.xla.engine import XlaEngine

_SHAPE: dict[str, Any] = {"d_model": 36, "n_layers": 3, "n_heads": 2, "n_kv_heads": 1, "d_ff": 52}
_STEPS = 3
_QWEN2 = ("model.qk_norm=false", "model.family=qwen2", "model.tie_embeddings=true")
_SMOLLM3 = ("model.qk_norm=false", "model.family=smollm3", "model.layers_without_rope=[0]")
CASES = {
    "diffusion": RecipeOptions(recipe="default"),
    "causal": RecipeOptions(recipe="causal", set=(*_QWEN2, "optimizer.kind=adamw")),
    "block": RecipeOptions(recipe="blocks", set=_SMOLLM3),
}


def workload(case: str, seq_len: int, batch: int) -> Workload:
    """Its widths and its vocabulary are no multiples of the chips, and no weight starts at zero."""
    asked = replace(CASES[case], size="tiny", seq_len=seq_len, batch=batch, rope_scale=4, **_SHAPE)
    recipe = new_recipe(replace(asked, set=(*(asked.set or ()), "optimizer.init=normal")))
    return Workload(recipe, 301)


def worst_error(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> float:
    return max(float(torch.dist(ours[name], each) / each.norm()) for name, each in theirs.items())


def torch_engine(work: Workload, precision: str) -> TorchEngine:
    network = Network.empty(work.config, torch.device("cpu"))
    engine = TorchEngine(network, work.recipe, Kernels(DTYPES[precision]))
    engine.load(None, None)
    return engine


def compare(work: Workload, ours: Any, theirs: TorchEngine) -> dict[str, float]:
    """In the last stage, whose rows are joined, stretched and sharpened."""
    stage, errors = work.recipe.stages[-1], dict.fromkeys(("loss", "gradients", "scores"), 0.0)
    shape, batches = work.recipe.step_shape(stage), work.batches(stage, _STEPS)
    for number, batch in enumerate(batches):
        # With no learning rate both keep the same weights, and momentum sums the same gradients.
        got, right = (engine.step(batch, shape, 0.0, number) for engine in (ours, theirs))
        errors["loss"] = max(errors["loss"], abs(got.loss / right.loss - 1))
        error = worst_error(ours.snapshot().optimizer, theirs.state().optimizer)
        errors["gradients"] = max(
            errors["gradients"], error, abs(got.grad_norm / right.grad_norm - 1)
        )
    before = {name: weight.clone() for name, weight in theirs.state().weights.items()}
    for engine in (ours, theirs):
        engine.step(batches[0], shape, 1.0, _STEPS)
        engine.sharpen(1.1)
    updates = [
        {n: w - before[n] for n, w in each.snapshot().weights.items()} for each in (ours, theirs)
    ]
    errors["update"] = worst_error(*updates)
    errors["scores"] = abs(ours.loss(batches[1], shape) / theirs.loss(batches[1], shape) - 1)
    return errors


def first_update(work: Workload, ours: Any, theirs: TorchEngine) -> dict[str, float]:
    """How each rule turns an error of the gradients into one of the update."""
    stage = work.recipe.stages[-1]
    shape, (batch,) = work.recipe.step_shape(stage), work.batches(stage, 1)
    before = {name: weight.clone() for name, weight in theirs.state().weights.items()}
    for engine in (ours, theirs):
        engine.step(batch, shape, 1.0, 0)
    states, errors = (ours.snapshot(), theirs.state()), {}
    stored = {name: name.removeprefix("model.") for name in before}  # as the optimizer names it
    adamw = [name for name in before if f"{stored[name]}.variance" in states[1].optimizer]
    for rule, names in (("adamw", adamw), ("muon", before.keys() - adamw)):
        if names:
            grads = [{n: each.optimizer[f"{stored[n]}.momentum"] for n in names} for each in states]
            updates = [{n: each.weights[n] - before[n] for n in names} for each in states]
            errors[f"{rule}_gradients"] = worst_error(*grads)
            errors[f"{rule}_update"] = worst_error(*updates)
            if rule == "adamw":
                flips = ((grads[0][n] * grads[1][n] < 0).float().mean() for n in names)
                errors["adamw_flipped_signs"] = float(max(flips))
    return errors


def xla_engine(work: Workload, precision: str, recompute: bool) -> XlaEngine:
    kernels = Kernels(DTYPES[precision], recompute=recompute)
    engine = XlaEngine(work.config, work.recipe, kernels, jax.devices(), micro_batch=1)
    engine.load(None, None)
    return engine


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options.add_argument("--seq-len", type=int, default=512, help="half of a row")
    options.add_argument("--batch", type=int, default=20, help="twice the rows of a step")
    asked = options.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    results = {}
    for case in asked.cases:
        work = workload(case, asked.seq_len, asked.batch)
        ours = xla_engine(work, asked.precision, recompute=case == "block")
        theirs = torch_engine(work, asked.precision)
        if asked.precision == "fp32":
            results[case] = compare(work, ours, theirs) | {"compilations": len(ours.steps)}
        else:
            results[case] = first_update(work, ours, theirs)
            engines = (torch_engine(work, precision) for precision in ("bf16", "fp32"))
            results[f"{case}, torch's bf16 against its fp32"] = first_update(work, *engines)
    show(results, asked.json)


if __name__ == "__main__":
    main()
