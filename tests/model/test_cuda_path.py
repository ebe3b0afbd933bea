"""The code that a GPU runs, as far as a CPU can show it. test_gpu.py has the rest."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from clanker.model.flash import flash_backward, flash_forward
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.flash_stand_in import flash_on_cpu
from clanker.data.rows import Rows
from clanker.devices import kernel_choice
from clanker.devices.gpu_specs import card_named
from clanker.model import (
    BlockDiffusion,
    Kernels,
    Network,
    Runner,
    Sampling,
    causal_batch,
    dense_attention,
    flash_attention,
    initialize,
    span_attention,
)
from clanker.model_loading.loading import network_config
from clanker.recipe.files import read_recipe
from clanker.recipe.flops import batch_flops
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.optimizer import orthogonalize
from tests.support.commands import ROOT
from tests.support.decoding import finish, state_of
from tests.support.networks import (
    CPU,
    MASK,
    VOCAB,
    gradients,
    random_batch,
    relative_error,
    small_network,
)

FLASH = kernel_choice.fastest_kernels(8, "bf16", compiled=False)


@pytest.fixture
def stand_in():
    with flash_on_cpu():
        yield


@pytest.mark.parametrize(("size", "millions"), [("base", 186), ("08b", 768), ("large", 1483)])
def test_the_real_sizes_go_forward_and_backward_on_meta_tensors(size, millions):
    """A host sync, such as `.item()`, would raise on them."""
    shape, meta = new_recipe(RecipeOptions(size=size)).model, torch.device("meta")
    network = Network.empty(network_config(shape, 65_536, 65_535), meta)
    assert sum(weight.numel() for weight in network.parameters()) == shape.parameters(65_536)
    assert round(shape.parameters(65_536) / 1e6) == millions
    network(random_batch([5000, 1, 3191]).to(meta), FLASH).backward()
    assert all(
        w.grad.shape == w.shape and w.grad.dtype == torch.float32 for w in network.parameters()
    )


@pytest.mark.parametrize("causal", [False, True])
def test_the_bf16_path_keeps_the_kernels_contract_and_the_numbers(stand_in, causal):
    network, lengths = small_network(), torch.tensor([70, 1, 57, 128])
    batch = random_batch(lengths.tolist())
    batch = causal_batch(batch.tokens % 49, lengths, lengths) if causal else batch
    for part in (batch, batch.part(70, 256)):
        expected = gradients(network, part, Kernels(attention=dense_attention))
        assert 1e-4 < relative_error(gradients(network, part, FLASH), expected) < 0.05


def test_the_stand_in_refuses_fp32(stand_in):
    with pytest.raises(AssertionError):
        small_network()(random_batch([8]), Kernels(attention=flash_attention))


def test_a_stage_compiles_once_whatever_its_masks_and_documents(stand_in):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    network, kernels = small_network(n_layers=3), replace(FLASH, compiler=counting)
    for seed, lengths in enumerate([[1024], [1, 1023], [100] * 10 + [24], [512, 512], [1000, 24]]):
        batch = random_batch(lengths, seed)
        assert (
            relative_error(gradients(network, batch, kernels), gradients(network, batch, FLASH))
            < 0.01
        )
    assert len(graphs) == 5  # before attention, queries, keys, after it, head. A break would raise


def test_flash_backward_is_the_gradient_of_flash_forward_with_unequal_spans(stand_in):
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(n, 2, 8, generator=generator).bfloat16() for n in (7, 9, 9, 7))
    spans = (torch.tensor([0, 3, 7]).int(), torch.tensor([0, 5, 9]).int(), 4, 5, True)
    out, lse = flash_forward(q, k, v, *spans)
    ours = [out, *flash_backward(grad, q, k, v, out, lse, *spans)]
    visible = torch.block_diag(torch.ones(3, 5).tril(2), torch.ones(4, 4).tril()).bool()
    wide = [x.float().requires_grad_() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in wide), visible)
    expected = expected.transpose(0, 1)
    grads = torch.autograd.grad(expected, wide, grad.float())
    assert relative_error(ours, [expected.detach(), *grads]) < 0.01
    on_meta = [x.to("meta") for x in (grad, q, k, v, out, lse, *spans[:2])]
    assert flash_forward(*on_meta[1:4], *on_meta[6:], *spans[2:])[1].shape == lse.shape
    assert flash_backward(*on_meta, *spans[2:])[1].shape == k.shape


def test_compiled_code_keeps_the_numbers_with_a_bf16_residual(stand_in):
    network, batch = small_network(), random_batch([70, 1, 57])
    kernels = replace(FLASH, compiler="aot_eager", residual=torch.bfloat16)
    expected = gradients(network, batch, Kernels(attention=dense_attention))
    assert relative_error(gradients(network, batch, kernels), expected) < 0.05


def residual_type(recipe, precision):
    engine = TorchEngine(
        small_network(), recipe, kernel_choice.fastest_kernels(None, precision, False)
    )
    seen = []
    engine.network.layers[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    engine.network(random_batch([8]), engine.kernels)
    return seen[0].dtype


def test_only_a_new_run_in_bf16_narrows_its_residual():
    new = new_recipe(RecipeOptions(size="tiny"))
    released = read_recipe(ROOT / "tests/formats/1/0.1.0/default/recipe.toml")
    assert residual_type(new, "bf16") == torch.bfloat16
    assert residual_type(new, "fp16") == residual_type(released, "bf16") == torch.float32


def test_newton_schulz_runs_in_fp16_on_a_card_without_bf16_and_loses_nothing():
    recipe = new_recipe(RecipeOptions(size="tiny"))
    assert (
        TorchEngine(small_network(), recipe, Kernels(torch.float16)).optimizer._dtype
        == torch.float16
    )
    # Singular values that fall over four decades, at a scale that fp16 cannot hold.
    noise = torch.randn(1, 96, 256, generator=torch.Generator().manual_seed(0))
    gradient = 1e-9 * torch.logspace(0, -4, 96)[:, None] * noise
    exact = [orthogonalize(gradient, torch.float32)]
    in_fp16, in_bf16 = (
        relative_error([orthogonalize(gradient, dtype)], exact)
        for dtype in (torch.float16, torch.bfloat16)
    )
    assert in_fp16 < in_bf16


def test_sdpa_is_always_kept_from_cudnn(monkeypatch):
    allowed, real = [], F.scaled_dot_product_attention

    def noting(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    small_network()(random_batch([8]), Kernels())
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()
    blocks = BlockDiffusion(mask_id=MASK, eot_id=MASK - 1, block_len=4)
    rows = Rows.of_documents([np.arange(16)])
    small_network()(blocks.training_batch(rows, 16, 16, torch.Generator()), Kernels())
    in_training = len(allowed)
    states = [state_of([1, MASK], MASK)]
    finish(Runner(small_network(), Kernels()), blocks.decoder, states, Sampling("causal"))
    assert 2 < in_training < len(allowed) and not any(allowed)


def test_tf32_is_allowed_for_a_gpus_step_and_not_left_on():
    with kernel_choice.tf32_products(torch.device("cuda")):
        assert torch.backends.cuda.matmul.allow_tf32
        with kernel_choice.tf32_products(torch.device("cuda"), allowed=False):
            assert not torch.backends.cuda.matmul.allow_tf32
    with kernel_choice.tf32_products(CPU):
        assert not torch.backends.cuda.matmul.allow_tf32


def test_every_tensor_of_a_micro_batch_is_pinned_on_its_way_to_a_gpu(monkeypatch):
    part, pinned, sent = random_batch([8, 8]).part(8, 16).scaled(2), [], []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: pinned.append(x.clone()) or pinned[-1]
    )
    monkeypatch.setattr(torch.Tensor, "to", lambda x, device, non_blocking: sent.append(x))
    part.to(torch.device("cuda"))
    assert len(sent) == 6 and list(map(id, sent)) == list(map(id, pinned))


def test_precision_follows_the_card_and_says_why():
    assert [kernel_choice.choose_precision(major, None)[0] for major in (None, 7, 8, 9)] == [
        "fp32",
        "fp16",
        "bf16",
        "bf16",
    ]
    assert "no bf16" in kernel_choice.choose_precision(7, None)[1]
    assert kernel_choice.fastest_kernels(7, "fp16", compiled=True).attention is span_attention


def test_the_flop_count_matches_torchs_counter():
    shape = replace(new_recipe(RecipeOptions(size="tiny")).model, n_layers=2)
    network = initialize(Network.empty(network_config(shape, 64, VOCAB - 1), CPU), "scaled", 0)
    batch, counted = random_batch([100, 28]), 0
    for part in (batch.part(0, 100), batch.part(100, 128)):  # so that no work crosses documents
        with FlopCounterMode(display=False) as counter:
            network(part, Kernels(attention=dense_attention)).backward()
        counted += counter.get_total_flops()
    assert batch_flops(
        replace(new_recipe(RecipeOptions("tiny")), model=shape), 64, batch
    ) == pytest.approx(counted, rel=0.005)


def test_an_unknown_card_has_no_peak_rate():
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA L4"]
    assert [card_named(name).peak_tflops for name in names] == [312, 756, 989, 121]
    assert (
        card_named("NVIDIA GeForce RTX 4090 Laptop GPU")
        is card_named("NVIDIA A100-SXM4-80GB MIG 3g.40gb")
        is None
    )
