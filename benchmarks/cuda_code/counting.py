"""A workload's step on the meta device: its kernels compiled, and its bytes moved and kept."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cuda_code.cubins import compile_kernels
from benchmarks.cuda_code.emitting import emit_cuda_code
from benchmarks.cuda_code.fake_card import FakeCard, pretend
from benchmarks.cuda_code.ledger import Ledger
from benchmarks.workload import Workload
from clanker.devices.kernel_choice import fastest_kernels
from clanker.model import Kernels, Network
from clanker.recipe.memory import Memory, MicroBatching
from clanker.training.engines.pytorch.engine import TorchEngine

META = torch.device("meta")


def count(card: FakeCard, names: list[str], scratch: Path) -> dict[str, Any]:
    """For each workload, at the micro-batch that it gets on this card."""
    pretend(card, scratch)
    ledger = Ledger()
    emitted = emit_cuda_code(META, ledger.launch)
    kernels, results = fastest_kernels(card.major, "bf16", compiled=True), {}
    for name in names:
        work = Workload.named(name)
        shape, memory = (
            work.recipe.step_shape(work.main_stage),
            Memory(work.recipe, work.vocab_size),
        )
        fit = memory.fit(shape.rows, shape.row_len, card.total_memory)
        assert fit is not None
        ratios, peaks = [], []
        for each in (fit, replace(fit, recompute=True)):
            peaks.append(peak_bytes(work, kernels, each, ledger))
            ratios.append(memory.peak_bytes(each.rows * shape.row_len, each.recompute) / peaks[-1])
        results[name] = {
            "step_tokens": shape.tokens,
            "micro_batch": fit.rows,
            "elementwise_gb": _block_traffic(work, kernels, fit, ledger) / 1e9,
            "peak_gb": peaks[0] / 1e9,
            "memory_estimate_ratio": ratios[0],
            "recomputing_peak_gb": peaks[1] / 1e9,
            "recomputing_memory_estimate_ratio": ratios[1],
        }
        if name == names[0]:
            slower = {
                "split_reductions_gb": replace(kernels, split_reductions=True),
                "uncompiled_gb": replace(kernels, compiler=None),
            }
            for key, fallback in slower.items():
                results[name][key] = _block_traffic(work, fallback, fit, ledger) / 1e9
    return results | compile_kernels(emitted, card, scratch)


def peak_bytes(work: Workload, kernels: Kernels, fit: MicroBatching, ledger: Ledger) -> int:
    """Of the rehearsal, which scores every position, with the optimizer's state beside it."""
    stage = work.main_stage
    engine = _engine(work, kernels, fit)
    weights = list(engine.network.parameters())
    grads = [weight.grad for weight in weights if weight.grad is not None]
    ledger.reset()
    ledger.keep([*weights, *grads, *engine.optimizer.state.values()])
    (batch,) = work.batches(stage, 1)
    with ledger:
        engine.rehearse(batch, work.recipe.step_shape(stage))
    return ledger.peak_bytes


def _block_traffic(work: Workload, kernels: Kernels, fit: MicroBatching, ledger: Ledger) -> float:
    """A step's bytes, less those of the same network without blocks."""
    shape, (batch,) = work.recipe.step_shape(work.main_stage), work.batches(work.main_stage, 1)
    part, moved = batch.part(0, fit.rows * shape.row_len).to(META), []
    for each in (work, work.with_layers(0)):
        engine = _engine(each, kernels, fit)
        trainable = [weight for weight in engine.network.parameters() if weight.requires_grad]
        ledger.reset()
        with ledger:
            torch.autograd.grad(engine.network(part, engine.kernels), trainable, allow_unused=True)
        moved.append(ledger.moved_bytes)
    return (moved[0] - moved[1]) * shape.rows / fit.rows


def _engine(work: Workload, kernels: Kernels, fit: MicroBatching) -> TorchEngine:
    network = Network.to_train(work.config, META, kernels.dtype)
    shape = work.recipe.step_shape(work.main_stage)
    engine = TorchEngine(network, work.recipe, replace(kernels, recompute=fit.recompute))
    engine.fits[shape.rows, shape.row_len] = fit
    return engine
