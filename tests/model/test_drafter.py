from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from clanker.model.drafter import loss

from clanker.data.rows import Rows
from clanker.model import Draft, Drafter, Drafting, Kernels, NetworkConfig, Reading, count_passes

CONFIG = NetworkConfig(50, 3, d_model=16, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=8, d_ff=24)
TOKENS, SCORED = torch.arange(10, 30), torch.arange(20) >= 6


@pytest.fixture
def drafting():
    torch.manual_seed(0)
    drafter, head = Drafter(CONFIG, 2), torch.nn.Linear(16, 50).requires_grad_(False)
    for weight in drafter.parameters():
        weight.data.normal_(1 if weight.ndim == 1 else 0, 0.3)
    return Drafting(drafter, torch.nn.Embedding(50, 16).requires_grad_(False), head, Kernels())


@pytest.fixture
def reading():
    logits, likeliest = torch.randn(14, 50, generator=torch.Generator().manual_seed(1)).topk(4)
    return Reading(torch.linspace(0, 900, 640).sin().view(20, 32), likeliest, logits)


def stock_twin(drafter):
    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        rms_norm_eps=CONFIG.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": CONFIG.rope_theta},
        layer_types=["full_attention"] * 2,
        target_layer_ids=[0, 1],
    )
    weights, twin = drafter.state_dict(), transformers.MuseGlimmerAssistantModel(config)
    weights["encoder.fc.weight"] = weights.pop("fc.weight") * weights.pop("feature_scale")
    weights["encoder.output_norm_enc.weight"] = weights.pop("hidden_norm.weight")
    twin.load_state_dict(weights)
    return twin


def reference_loss(twin, drafting, example, reading):
    """One block at a time, through `transformers`, which is shown only what lies before it."""
    total = 0
    for anchor, weights in zip(example.anchors.tolist(), example.weights, strict=True):
        block = drafting.embed(torch.tensor([[TOKENS[anchor], 3, 3, 3]]))
        states = twin(block, reading.features[None, :anchor]).last_hidden_state[0, 1:]
        for place, predicted in enumerate(drafting.head(states).log_softmax(1)):
            if weights[place]:
                row = anchor + place - 6
                wanted = (reading.logits[row] * loss._SHARPENING).softmax(0)
                total -= weights[place] * (wanted * predicted[reading.likeliest[row]]).sum()
    return total


@pytest.mark.parametrize("chunk_tokens", [8, 1024])
def test_loss_and_gradients_are_those_of_the_stock_network(
    drafting, reading, chunk_tokens, monkeypatch
):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", chunk_tokens)
    example, twin = Draft(block_len=4).example(TOKENS, SCORED), stock_twin(drafting.drafter)
    expected = reference_loss(twin, drafting, example, reading)
    expected.backward()
    torch.testing.assert_close(drafting.accumulate([(example, reading)], None), expected.detach())
    ours, close = dict(drafting.drafter.named_parameters()), {"atol": 1e-3, "rtol": 1e-3}
    for name, weight in twin.layers.named_parameters():
        torch.testing.assert_close(ours[f"layers.{name}"].grad, weight.grad, **close)
    folded = twin.encoder.fc.weight.grad * ours["feature_scale"]
    torch.testing.assert_close(ours["fc.weight"].grad, folded, **close)


def test_a_loss_over_common_tokens_is_the_whole_one_when_all_are_common(drafting, reading):
    example = Draft(block_len=4).example(TOKENS, SCORED)
    whole = drafting.accumulate([(example, reading)], None)
    torch.testing.assert_close(drafting.accumulate([(example, reading)], torch.arange(50)), whole)
    assert drafting.accumulate([(example, reading)], torch.arange(4)) != whole


@pytest.mark.parametrize("chunk_tokens", [12, 1024])
def test_documents_that_go_together_do_not_see_each_other(
    drafting, reading, chunk_tokens, monkeypatch
):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", chunk_tokens)
    example = Draft(block_len=4).example(TOKENS, SCORED)
    read = [(example, reading), (example, replace(reading, features=reading.features.flip(1)))]
    apart = sum(drafting.accumulate([pair], None) for pair in read)
    expected = drafting.drafter.fc.weight.grad.clone()
    drafting.drafter.zero_grad()
    torch.testing.assert_close(drafting.accumulate(read, None), apart)
    torch.testing.assert_close(drafting.drafter.fc.weight.grad, expected, atol=1e-3, rtol=1e-3)


def test_a_drafter_runs_in_bf16(drafting, reading):
    example = Draft(block_len=4).example(TOKENS, SCORED)
    exact = drafting.accumulate([(example, reading)], None)
    narrow = replace(drafting, head=drafting.head.bfloat16(), kernels=Kernels(torch.bfloat16))
    assert float(narrow.accumulate([(example, reading)], None)) == pytest.approx(
        float(exact), rel=0.02
    )


def test_blocks_begin_within_answers_and_count_only_up_to_their_end():
    scored = np.array([0, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0], bool)
    rows = Rows(np.arange(13), np.array([10, 3]), scored)
    batch = Draft(block_len=4, anchor_share=1).training_batch(rows, 13, 13, torch.Generator())
    (example,) = batch.examples
    assert example.tokens.tolist() == list(range(9))
    assert example.anchors.tolist() == [2, 3, 7]
    assert (example.weights > 0).sum(dim=1).tolist() == [2, 1, 1]
    assert float(example.weights.sum()) == pytest.approx(1)
    assert example.weights[0, 1] < example.weights[0, 0]


@pytest.mark.parametrize(
    ("hits", "passes"),
    [([[0, 0]] * 6, 7), ([[1, 1]] * 6, 3), ([[0, 1]] * 6, 7), ([[1, 0], [1, 1], [0, 0]], 3)],
)
def test_passes_are_counted_as_an_engine_makes_them(hits, passes):
    assert count_passes(torch.tensor(hits)) == passes
