"""Greedy decoding's speed, beside stock `generate` with its static cache and its compiled pass.

Both sides have random weights of one shape, the same prompts, and one untimed round first. Random
weights draft badly, so speculation is given as passes a second, which a real model multiplies.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.workload import Workload
from clanker.devices.decoding_check import checked_runner
from clanker.devices.kernel_choice import inference_kernels
from clanker.model import (
    BlockDiffusion,
    Decoding,
    Diffusion,
    Network,
    Objective,
    Runner,
    Sampling,
    Task,
    initialize,
)
from clanker.model_loading.hf_config import make_config

_NEW_TOKENS, _ROUNDS = 128, 3


def decoding(work: Workload, device: torch.device) -> Iterator[dict[str, Any]]:
    config, kernels = work.config, inference_kernels(device)
    network = Network.empty(replace(config, adapter_rank=0), device, kernels.dtype)
    initialize(network, "normal", 0).requires_grad_(False)
    began = time.perf_counter()
    runner = checked_runner(network, kernels)
    yield {
        "start_up_seconds": round(time.perf_counter() - began, 1),
        "compiled": runner.kernels.compiler is not None,
        "cuda_graphs": runner.graphs is not None,
    }
    blocks = BlockDiffusion(mask_id=config.mask_id, eot_id=0, block_len=8)
    both_ways = Diffusion(mask_id=config.mask_id, eot_id=0)
    for objective, strategy in (
        (blocks, "causal"),
        (blocks, "speculative"),
        (both_ways, "ancestral"),
    ):
        for prompts in _batches(work):
            yield {
                "strategy": strategy,
                **_ours(runner, objective, strategy, prompts),
            }


def stock_decoding(work: Workload, device: torch.device) -> Iterator[dict[str, Any]]:
    """On a GPU `generate` compiles its pass, with CUDA graphs, when its cache is static."""
    try:
        import transformers
    except ImportError:
        yield {"skipped": "transformers is not installed"}
        return
    table = make_config(work.recipe.model, True, 8192, None, {"vocab_size": work.vocab_size})
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**table), dtype=inference_kernels(device).dtype
        ).eval()
    model.generation_config.eos_token_id = None
    for prompts in _batches(work):
        ids = torch.as_tensor(prompts, device=device)

        def generate(ids: torch.Tensor = ids) -> int:
            options = {"do_sample": False, "cache_implementation": "static"}
            out = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, **options
            )
            return out.cpu().shape[1] - ids.shape[1]

        yield {"strategy": "causal", **_timed(generate, prompts)}


def _batches(work: Workload) -> list[np.ndarray]:
    """One short prompt, eight of them, and one that leaves the context just room for the rest."""
    sizes = (1, 128), (8, 128), (1, work.recipe.seq_len - _NEW_TOKENS)
    return [np.random.default_rng(0).integers(work.config.mask_id, size=size) for size in sizes]


def _ours(
    runner: Runner, objective: Objective, strategy: str, prompts: np.ndarray
) -> dict[str, Any]:
    def generate() -> int:
        tasks = []
        for prompt in prompts:
            tokens = np.concatenate([prompt, np.full(_NEW_TOKENS, objective.mask_id)])
            rng = torch.Generator()
            state = Decoding(tokens, tokens == objective.mask_id, rng, len(tokens))
            decoder = objective.decoder(state, Sampling(strategy, temperature=0))
            tasks.append(Task(decoder, len(tokens)))
        runner.run(tasks)
        return max(task.passes for task in tasks)

    return _timed(generate, prompts)


def _timed(generate: Callable[[], int], prompts: np.ndarray) -> dict[str, Any]:
    """`generate` returns its count of passes. The time includes reading the prompts."""
    times = []
    for _ in range(1 + _ROUNDS):
        began = time.perf_counter()
        passes = generate()
        times.append(time.perf_counter() - began)
    seconds = statistics.median(times[1:])
    return {
        "batch": len(prompts),
        "prompt_tokens": prompts.shape[1],
        "new_tokens_per_second": round(len(prompts) * _NEW_TOKENS / seconds),
        "passes_per_second": round(passes / seconds),
        "first_round_seconds": round(times[0], 1),
    }
