from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from clanker.model.rope import frequencies, rotations
from torch.utils._python_dispatch import TorchDispatchMode

from clanker.model import Batch, Kernels, Network, Spans, causal_batch, dense_attention, initialize
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.run_folder.tensors import named_weights
from tests.support.networks import (
    CPU,
    MASK,
    VOCAB,
    gradients,
    random_batch,
    relative_error,
    small_network,
)


def logits(network, tokens, lengths, causal=False):
    spans, places = Spans.of(lengths, causal=causal), torch.arange(len(tokens))
    hidden = network.scored_states(Batch(tokens, spans, places, places, places), Kernels())
    return network.logits(hidden, Kernels())[:, :MASK]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("changes", [{}, {"tie_embeddings": True}, {"qk_norm": False}])
def test_logits_equal_stock_transformers(changes, causal):
    import transformers

    network = small_network(rope_theta=237_000.0, **changes)
    kind = "Qwen3" if network.config.qk_norm else "Llama"
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        intermediate_size=48,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 237_000.0},
        tie_word_embeddings=network.config.tie_embeddings,
        is_causal=causal,
    )
    stock = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    stock.load_state_dict({"lm_head.weight": network.head, **named_weights(network)})
    tokens = random_batch([40]).tokens
    expected = stock(tokens[None]).logits[0, :, :MASK]
    torch.testing.assert_close(
        logits(network, tokens, [40], causal), expected, atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents_get_the_logits_they_get_alone(causal):
    network, lengths = small_network(), [5, 1, 9, 9, 20]
    tokens = random_batch(lengths).tokens
    alone = [logits(network, part, [len(part)], causal) for part in tokens.split(lengths)]
    torch.testing.assert_close(logits(network, tokens, lengths, causal), torch.cat(alone))


@pytest.mark.parametrize(
    "kernels", [Kernels(torch.float64), Kernels(torch.float64, recompute=True)]
)
def test_the_fast_path_has_the_plain_losss_gradients(kernels):
    network, batch = small_network().double(), random_batch([700, 3, 500, 500])
    plain = Kernels(torch.float64, dense_attention)
    hidden = network.scored_states(batch, plain)
    loss = (
        F.cross_entropy((hidden @ network.head.T)[:, :MASK], batch.targets, reduction="none")
        @ batch.weights
    )
    expected = [loss.detach(), *torch.autograd.grad(loss, list(network.parameters()))]
    assert relative_error(gradients(network, batch, kernels), expected) < 1e-10


def test_accumulation_equals_one_batch_with_very_uneven_mask_counts():
    network, kernels = small_network().double(), Kernels(torch.float64)
    batch = random_batch([64, 1, 63, 64, 30, 34, 64, 64])
    parts = [batch.part(*edges) for edges in [(0, 64), (64, 65), (65, 256), (256, 384)]]
    assert max(len(part.scored) for part in parts) > 20 * min(len(part.scored) for part in parts)
    summed = [
        sum(each)
        for each in zip(*(gradients(network, part, kernels) for part in parts), strict=True)
    ]
    assert relative_error(summed, gradients(network, batch, kernels)) < 1e-12


def test_extreme_masks_give_finite_losses_and_gradients():
    from clanker.model import Masking

    ones = torch.ones(4, dtype=torch.long)
    batches = [
        random_batch([1, 1, 1]),
        random_batch([30], masking=Masking((0, 0))),
        random_batch([30], masking=Masking((1, 1))),
        causal_batch(ones, ones, ones),
    ]
    assert [len(batch.scored) for batch in batches] == [3, 1, 30, 0]
    for batch in batches:
        assert all(value.isfinite().all() for value in gradients(small_network(), batch, Kernels()))


def test_no_full_logits_tensor_is_made():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    network = small_network()
    network = initialize(Network.empty(replace(network.config, vocab_size=4096), CPU), "scaled", 0)
    batch = random_batch([128] * 32)
    with Watch():
        gradients(network, batch, Kernels())
    assert max(sizes) <= len(batch.scored) * 4096 / 3


def test_ntk_scaling_slows_the_slowest_rotation_by_the_scale_and_keeps_the_fastest():
    shape = new_recipe(RecipeOptions(size="08b")).model
    scaled, plain = (
        frequencies(96, base, None, CPU) for base in (shape.rope_theta, shape.rope_base)
    )
    assert (scaled[0], plain[-1] / scaled[-1]) == (1, pytest.approx(16))


def test_rope_is_still_relative_at_131072():
    speeds = frequencies(96, 1e5, None, CPU)
    cos, sin = rotations(torch.tensor([131_071, 131_070, 1]), speeds, torch.float32)
    torch.testing.assert_close(cos[0] * cos[1] + sin[0] * sin[1], cos[2], atol=1e-6, rtol=0)


def test_a_prompt_scores_the_same_alone_and_in_a_ragged_batch():
    network, batch = small_network(), random_batch([5, 40, 1, 17])
    alone = [network.losses(batch.part(*edges), Kernels()) for edges in batch.parts(1)]
    assert len(alone) == 4
    torch.testing.assert_close(network.losses(batch, Kernels()), torch.cat(alone))
