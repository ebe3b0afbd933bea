"""A drafter on a GPU: its parent's answering, its step, and what a round of decoding costs.

The weights are random, since no time depends on them, and so no draft is accepted.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.workload import Workload
from clanker.devices import kernel_choice
from clanker.evaluation.speed import seconds_per_pass
from clanker.inference.stock_answers import Answerer
from clanker.inference.stock_decoding import decode_with_stock
from clanker.model import Kernels
from clanker.model_loading.dflash import drafter_config
from clanker.model_loading.hf_config import make_config
from clanker.model_loading.loading import drafter_of
from clanker.model_loading.stock import import_transformers
from clanker.planning.parents import PARENTS
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.training.drafting.engine import DraftEngine
from clanker.training.drafting.session import longest_batch

_STEPS, _PROMPT_TOKENS, _NEW_TOKENS = 2, 64, 32


def time_drafter(work: Workload, device: torch.device) -> Iterator[dict[str, Any]]:
    """The parent has the shape of SmolLM2-1.7B, or on a CPU the workload's own."""
    transformers, known, size = import_transformers(), PARENTS[0], "base"
    if device.type == "cpu":
        known, size = replace(known, shape=work.recipe.model, vocab_size=work.vocab_size), "tiny"
    recipe = new_recipe(RecipeOptions(size=size, recipe="draft"), source=known)
    assert recipe.drafter is not None
    dtype = kernel_choice.inference_kernels(device).dtype
    ids = {"vocab_size": known.vocab_size, "eos_token_id": None, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(**make_config(known.shape, True, 8192, None, ids))
    with device:
        parent = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    parent.eval().requires_grad_(False)

    prompt, rows = list(range(_PROMPT_TOKENS)), recipe.drafter.answer_batch
    marks: list[float] = []
    answerer = Answerer(parent, (), rows)
    answerer.answer([prompt] * rows, _NEW_TOKENS, lambda: marks.append(time.perf_counter()))
    passes = _NEW_TOKENS // 2
    yield {"answer_tokens_per_second": round(rows * passes / (marks[-1] - marks[-1 - passes]))}

    engine = DraftEngine(drafter_of(recipe, device), parent, recipe, Kernels(dtype))
    engine.load(None, None)
    stage, marks = recipe.stages[0], []
    batch, shape = longest_batch(recipe, stage), recipe.step_shape(stage)
    for number in range(1 + _STEPS):
        engine.step(batch, shape, 0.01, number)
        marks.append(time.perf_counter())
    yield {
        "tokens_per_second": round(_STEPS * shape.tokens / (marks[-1] - marks[0])),
        "peak_gb": round(engine.peak_memory_bytes() / 1e9, 1),
    }

    config = transformers.AutoConfig.for_model(**drafter_config(recipe, 8192))
    assistant = transformers.AutoModel.from_config(config, dtype=dtype).to(device).eval()
    plain, drafted = (
        seconds_per_pass([decode_with_stock(parent, prompt, _NEW_TOKENS, (), each)])
        for each in (None, assistant)
    )
    yield {"plain_tokens_per_second": round(1 / plain, 1), "break_even": round(drafted / plain, 2)}
