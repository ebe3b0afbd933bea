"""Speed, MFU and memory on a real GPU: each recipe's stages, baselines, drafting and decoding.

It needs torch 2.11 or newer, numpy, safetensors and click, and for drafting and decoding's baseline
`transformers`. Each figure is printed as it comes, the most wanted first. Batches are drawn
beforehand. MFU counts only the attention that is computed.
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.compiled_baseline import CompiledBaseline
from benchmarks.gpu_decoding import decoding, stock_decoding
from benchmarks.reporting import machine, parser
from benchmarks.workload import NAMES, Workload
from clanker.devices import kernel_choice
from clanker.devices.gpu_specs import card_named
from clanker.devices.probe import probe
from clanker.model import Batch, random_network
from clanker.recipe.flops import batch_flops
from clanker.recipe.memory import Memory
from clanker.recipe.schema import Stage
from clanker.sizes import SIZES
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.kernel_check import KernelCheck

Figures = dict[str, Any]
Job = Callable[[Workload, torch.device], Iterator[Figures]]

_TIMED_STEPS = 2  # the long stage alternates between two mixes of documents
_TOP_KERNELS = 8
_LR_SCALE = 0.01


def ours(work: Workload, device: torch.device) -> Iterator[Figures]:
    """The main stage, its costliest kernels, and then the other stages."""
    major, recipe = kernel_choice.capability(device), work.recipe
    precision = kernel_choice.choose_precision(major, None)[0]
    check = KernelCheck(work.config, device)
    wanted = kernel_choice.fastest_kernels(major, precision, compiled=device.type == "cuda")
    network = random_network(work.config, device, wanted.dtype)
    engine = TorchEngine(network, recipe, check.available(wanted, major), check=check)
    for stage in sorted(recipe.stages, key=lambda stage: stage != work.main_stage):
        shape, batches = recipe.step_shape(stage), work.batches(stage, 1 + _TIMED_STEPS)
        step = partial(engine.step, shape=shape, lr_scale=_LR_SCALE, updates_before=0)
        figures = _timed(work, device, step, batches)
        yield {
            **_described(work, stage),
            **figures,
            "micro_batch": engine.micro_batching(shape).rows,
            "flash_3": check.flash_3,
            "fallbacks": engine.fallbacks,
        }
        if stage == work.main_stage:
            yield {"top_kernels": _top_kernels(partial(step, batches[0]), device)}


def baseline(work: Workload, device: torch.device) -> Iterator[Figures]:
    """On the main stage's batches, with the largest micro-batch that fits."""
    stage = work.main_stage
    shape, batches = work.recipe.step_shape(stage), work.batches(stage, 1 + _TIMED_STEPS)
    model = CompiledBaseline(work.config, device, "inductor" if device.type == "cuda" else None)
    for rows in range(_most_rows(work, device), 0, -1):
        if shape.rows % rows == 0:
            step = partial(model.step, row_len=shape.row_len, micro_batch=rows)
            try:
                figures = _timed(work, device, step, batches)
            except torch.OutOfMemoryError:
                continue
            yield {**_described(work, stage), **figures, "micro_batch": rows}
            return
    yield {"failed": "one row does not fit"}


def drafting(work: Workload, device: torch.device) -> Iterator[Figures]:
    try:
        import transformers  # noqa: F401
    except ImportError:
        yield {"skipped": "transformers is not installed"}
        return
    from benchmarks.gpu_drafting import time_drafter

    yield from time_drafter(work, device)


def _most_rows(work: Workload, device: torch.device) -> int:
    """The baseline keeps more for each token than ours, and each try costs it a compilation."""
    shape = work.recipe.step_shape(work.main_stage)
    if device.type != "cuda":
        return shape.rows
    card_bytes = torch.cuda.get_device_properties(device).total_memory
    memory = Memory(replace(work.recipe, narrow_residual=None), work.vocab_size)
    fit = memory.fit(shape.rows, shape.row_len, card_bytes)
    return fit.rows if fit else 1


def _described(work: Workload, stage: Stage) -> Figures:
    shape, number = work.recipe.step_shape(stage), work.recipe.stages.index(stage) + 1
    return {"stage": number, "objective": stage.objective, "span": shape.span}


def _timed(
    work: Workload, device: torch.device, step: Callable[[Batch], object], batches: Sequence[Batch]
) -> Figures:
    """The first step compiles and checks the kernels, and is timed apart."""
    marks = [time.perf_counter()]
    for batch in batches:
        step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize()
            if batch is batches[0]:
                torch.cuda.reset_peak_memory_stats()
        marks.append(time.perf_counter())
    seconds = (marks[-1] - marks[1]) / (len(batches) - 1)
    flops = statistics.fmean(batch_flops(work.recipe, work.vocab_size, b) for b in batches[1:])
    card = card_named(torch.cuda.get_device_name()) if device.type == "cuda" else None
    return {
        "tokens_per_second": round(len(batches[0].tokens) / seconds),
        "mfu": card and round(flops / seconds / (card.peak_tflops * 1e12), 3),
        "peak_gb": round(kernel_choice.peak_memory_bytes(device) / 1e9, 1),
        "first_step_seconds": round(marks[1] - marks[0], 1),
    }


def _top_kernels(step: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Shares of the device's time."""
    activity = getattr(torch.profiler.ProfilerActivity, device.type.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        on_card = device.type == "cuda"
        times[event.key[:80]] += (
            event.self_device_time_total if on_card else event.self_cpu_time_total
        )
    total = times.total() or 1  # a container may forbid profiling
    return {name: round(spent / total, 3) for name, spent in times.most_common(_TOP_KERNELS)}


def _print(figures: Figures, as_json: bool) -> None:
    plain = "  ".join(f"{name}={value}" for name, value in figures.items())
    print(json.dumps(figures) if as_json else plain, flush=True)


def _run(job: Job, name: str, device: torch.device, as_json: bool) -> None:
    for figures in job(Workload.named(name), device):
        _print({"workload": name, "side": job.__name__, **figures}, as_json)


def main() -> None:
    options = parser(__doc__)
    everything = ["08b", "blocks", "convert", "base", "large"]
    options.add_argument("--workloads", nargs="+", choices=NAMES, default=everything)
    options.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options.add_argument("--minutes", type=float, default=8, help="what is left then is skipped")
    asked = options.parse_args()
    deadline, gpus = time.monotonic() + 60 * asked.minutes, probe(asked.device)
    if gpus.problem:
        options.error(f"It needs a GPU, but {gpus.problem}")
    _print({"device": gpus.name or machine(), "torch": torch.__version__}, asked.json)
    jobs = [(ours, name) for name in asked.workloads]
    baselines = [(baseline, name) for name in asked.workloads if name in SIZES]
    failed = False
    decoders = [(job, asked.workloads[0]) for job in (drafting, decoding, stock_decoding)]
    for job, name in [*jobs[:1], *baselines[:1], *decoders, *jobs[1:], *baselines[1:]]:
        arguments = (job, name, torch.device(asked.device), asked.json)
        if problem := _in_process_until(deadline, arguments):
            _print({"workload": name, "side": job.__name__, "unfinished": problem}, asked.json)
            failed = True
    sys.exit(failed)


def _in_process_until(deadline: float, arguments: tuple[Any, ...]) -> str | None:
    """A process for each job frees the card's memory, and keeps a crash from ending the rest."""
    if time.monotonic() >= deadline:
        return "out of time; raise --minutes"
    process = multiprocessing.get_context("spawn").Process(target=_run, args=arguments)
    process.start()
    process.join(deadline - time.monotonic())
    if process.is_alive():
        process.kill()
        process.join()
        return "out of time; raise --minutes"
    return f"exit code {process.exitcode}" if process.exitcode else None


if __name__ == "__main__":
    main()
