"""The estimate behind the micro-batch, against a count of uncompiled code on meta tensors.

`python -m benchmarks.cuda_code` does the same for compiled code, which takes torch's CUDA build.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.cuda_code.counting import META, peak_bytes
from benchmarks.cuda_code.ledger import Ledger
from benchmarks.workload import Workload
from clanker.devices.kernel_choice import fastest_kernels
from clanker.model import Kernels, Masking, Network, is_adapter_weight
from clanker.model_loading import loading
from clanker.model_loading.hf_config import make_config
from clanker.model_loading.loading import drafter_of
from clanker.planning.parents import PARENTS, KnownParent
from clanker.recipe.memory import USABLE_SHARE, DrafterMemory, Memory, MicroBatching
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Shape
from clanker.run_control.options import SessionOptions
from clanker.run_folder.tensors import named_weights
from clanker.training.drafting.engine import DraftEngine
from clanker.training.drafting.session import longest_batch
from clanker.training.engines.pytorch.engine import build_engine
from clanker.training.ranks import Ranks
from tests.support.networks import random_batch

FLASH = fastest_kernels(8, "bf16", compiled=False)
GIB = 2**30


@pytest.mark.parametrize(
    ("name", "rows", "recompute"),
    [("base", 4, False), ("08b", 1, False), ("08b", 2, True), ("blocks", 1, False)],
)
def test_the_estimate_is_within_15_percent(name, rows, recompute):
    work = Workload.named(name).with_layers(6)
    counted = peak_bytes(work, FLASH, MicroBatching(rows, recompute), Ledger())
    memory = Memory(work.recipe, work.vocab_size, compiled=False)
    assert memory.peak_bytes(8192 * rows, recompute) == pytest.approx(counted, rel=0.15)


def test_convert_of_a_1_7b_parent_fits_a_24_gb_card_at_2k_even_uncompiled():
    work = Workload.named("convert")
    shape = work.recipe.step_shape(work.main_stage)
    assert (round(work.recipe.model.parameters(work.vocab_size) / 1e8), shape.row_len) == (17, 2048)
    card_bytes = 22 * GIB  # what an L4 and an A10 really offer
    memory = Memory(work.recipe, work.vocab_size, compiled=False)
    fit = memory.fit(shape.rows, shape.row_len, card_bytes)
    assert fit.rows >= 1 and not fit.recompute
    counted = peak_bytes(work, FLASH, fit, Ledger())
    assert counted < USABLE_SHARE * card_bytes
    assert memory.peak_bytes(fit.rows * 2048, recompute=False) == pytest.approx(counted, rel=0.15)


@pytest.mark.parametrize(
    "parent",
    [
        PARENTS[0],
        KnownParent(
            "Qwen3-1.7B", Shape(2048, 28, 16, 8, 128, 6144, True, True, 1e-6, 1e6, 1.0), 151_936
        ),
        KnownParent(
            "Qwen3-4B", Shape(2560, 36, 32, 8, 128, 9728, True, True, 1e-6, 1e6, 1.0), 151_936
        ),
    ],
    ids=lambda parent: parent.name,
)
@pytest.mark.slow
def test_blocks_with_a_lora_fits_a_24_gb_card_at_2k(parent):
    recipe = new_recipe(RecipeOptions(recipe="blocks", lora_rank=16), source=parent)
    work, card_bytes = Workload(recipe, parent.vocab_size), 22 * GIB
    memory = Memory(recipe, parent.vocab_size, compiled=False)
    fit = memory.fit(recipe.batch, recipe.seq_len, card_bytes)
    counted = peak_bytes(work, FLASH, fit, Ledger())
    assert recipe.seq_len == 2048 and counted < USABLE_SHARE * card_bytes
    assert memory.peak_bytes(fit.rows * 2048, fit.recompute) == pytest.approx(counted, rel=0.15)


def test_a_7b_parent_that_is_accepted_for_a_24_gb_card_also_loads_there(monkeypatch):
    mistral = Shape(4096, 32, 32, 8, 128, 14_336, False, False, 1e-5, 1e6, 1.0)
    work = Workload(replace(Workload.named("convert").recipe, model=mistral), 32_768)
    shape, card_bytes = work.recipe.step_shape(work.main_stage), 22 * GIB
    memory = Memory(work.recipe, work.vocab_size, compiled=False)
    fit = memory.fit(shape.rows, shape.row_len, card_bytes)
    assert fit and 4 * mistral.parameters(work.vocab_size) > card_bytes

    # The parent's files, as tensors on the host that take no memory.
    stored = {
        name: torch.zeros((), dtype=torch.bfloat16).expand(weight.shape)
        for name, weight in named_weights(Network.empty(work.config, META)).items()
        if not is_adapter_weight(name)
    }
    monkeypatch.setattr(loading, "read_tensors", lambda files: stored.items())
    files = SimpleNamespace(shape=mistral, weight_files=(), has_lora=False)
    parent = SimpleNamespace(name="7B", base=lambda: files)
    record = SimpleNamespace(data=work.config)
    run = SimpleNamespace(record=record, recipe=work.recipe, source=parent, checkpoint=None)
    # A network is first outlined on the meta device, which here stands for the card as well.
    monkeypatch.setattr(Network, "__init__", _disable_current_modes()(Network.__init__))
    with Ledger() as ledger:
        engine = build_engine(run, SessionOptions(precision="bf16"), "meta", Ranks())
    held = sum(weight.nbytes for weight in engine.network.parameters())
    assert 14e9 < held < ledger.peak_bytes < memory.peak_bytes(0, fit.recompute)
    assert peak_bytes(work, FLASH, fit, Ledger()) < USABLE_SHARE * card_bytes


class FusedAttention(torch.autograd.Function):
    """Keeps what a card's kernel keeps. On meta tensors, torch's would make every score."""

    @classmethod
    def attend(cls, q, k, v, attn_mask=None, **_):
        return cls.apply(q, k, v, None if attn_mask is None else attn_mask.to(q.dtype))

    @staticmethod
    def forward(ctx, q, k, v, mask):
        ctx.save_for_backward(q, k, v, mask, out := torch.empty_like(q))
        return out

    @staticmethod
    def backward(ctx, grad):
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None


def test_an_8b_parent_and_its_drafter_fit_a_24_gb_card_at_2k(monkeypatch):
    # It looks at the positions, which have no values here.
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    monkeypatch.setattr(F, "scaled_dot_product_attention", FusedAttention.attend)
    qwen3 = Shape(4096, 36, 32, 8, 128, 12_288, True, False, 1e-6, 1e6, 1.0)
    recipe = new_recipe(RecipeOptions(recipe="draft"), source=KnownParent("8B", qwen3, 151_936))
    config = make_config(qwen3, True, 8192, None, {"vocab_size": 151_936})
    with META:
        parent = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    drafter, stage = drafter_of(recipe, META), recipe.stages[0]
    assert (parent.num_parameters() // 10**9, recipe.seq_len) == (8, 2048)
    batch = longest_batch(recipe, stage)
    with Ledger() as ledger:
        ledger.keep([*parent.requires_grad_(False).parameters(), *drafter.parameters()])
        engine = DraftEngine(drafter, parent, recipe, Kernels(torch.bfloat16))
        engine._accumulate(batch.examples[:2])
        engine.optimizer.step(1.0, 0)
    assert 18e9 < ledger.peak_bytes < USABLE_SHARE * 22 * GIB
    memory = DrafterMemory(recipe, 151_936)
    assert memory.fit(recipe.batch, 2048, 22 * GIB)
    assert memory.peak_bytes(2048, False) == pytest.approx(ledger.peak_bytes, rel=0.05)


def test_08b_recomputes_in_no_stage_on_an_80_gb_card():
    work = Workload.named("08b")
    shapes = [work.recipe.step_shape(stage) for stage in work.recipe.stages]
    memory = Memory(work.recipe, work.vocab_size)
    fits = {shape.row_len: memory.fit(shape.rows, shape.row_len, 79 * GIB) for shape in shapes}
    assert fits == {8192: MicroBatching(6), 32_768: MicroBatching(1)}


def test_08b_scores_131072_tokens_within_80_gb():
    network = Network.empty(Workload.named("08b").config, META)
    batch = random_batch([131_072], masking=Masking((1, 1))).to(META)
    with Ledger() as ledger:
        ledger.keep(network.parameters())
        network.losses(batch, FLASH)
    assert 4e9 < ledger.peak_bytes < 20e9
