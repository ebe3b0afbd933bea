"""Decoding with attention both ways, on a network whose distribution is known exactly."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from clanker.model import (
    Batch,
    Kernels,
    NetworkConfig,
    Runner,
    Sampling,
    Spans,
    Task,
    diffusion_decoder,
)
from tests.support.decoding import finish, state_of
from tests.support.networks import MASK, small_network

JOINT = {(0, 0, 1): 0.4, (1, 1, 0): 0.3, (0, 1, 1): 0.2, (2, 0, 0): 0.1}
HOLE = 3


class Constant:
    """Stands in for a network. Its hidden states are the logits, and the last id is the mask."""

    def __init__(self, logits):
        self._logits, self.head = logits, torch.eye(size := len(logits))
        self.config = NetworkConfig(
            size, size - 1, size, n_layers=1, n_heads=1, n_kv_heads=1, head_dim=12, d_ff=1
        )

    def hidden(self, tokens, positions, attends, wanted, kernels, noisy=None):
        return self._logits.expand(len(wanted), -1)


class ExactDenoiser(Constant):
    """It learns what the other places hold through the runner's own attention and cache."""

    def __init__(self):
        super().__init__(torch.zeros(4))

    def hidden(self, tokens, positions, attends, wanted, kernels, noisy=None):
        values = F.one_hot(positions * 4 + tokens, 12)[:, None].float()
        seen = attends[0](values * 0, values * 0, values)[wanted].view(-1, 3, 4)[..., :HOLE] > 0
        table = torch.zeros(len(wanted), 4)
        for outcome, probability in JOINT.items():
            own = F.one_hot(torch.tensor(outcome), 4)
            is_possible = ~(seen & (own[:, :HOLE] == 0)).flatten(1).any(dim=1, keepdim=True)
            table += probability * is_possible * own[positions[wanted]]
        return (table + 1e-12).log().index_fill(1, torch.tensor([HOLE]), 5.0)


def fill(states, sampling, network=None):
    runner = Runner(network or ExactDenoiser(), Kernels())
    return finish(runner, diffusion_decoder, states, sampling)


def draw(sampling, count=1500, start=(HOLE,) * 3, **options):
    texts, _ = fill([state_of(start, HOLE, seed, **options) for seed in range(count)], sampling)
    return {key: n / count for key, n in Counter(map(tuple, texts)).items()}


@pytest.mark.parametrize("block_len", [1, 2, 3])
def test_ancestral_sampling_with_an_exact_denoiser_gives_the_joint(block_len):
    assert draw(Sampling(block_len=block_len)) == pytest.approx(JOINT, abs=0.04)


def test_infilling_gives_the_conditional():
    assert draw(Sampling(), start=(HOLE, 1, HOLE)) == pytest.approx(
        {(1, 1, 0): 0.6, (0, 1, 1): 0.4}, abs=0.04
    )


def test_one_step_gives_the_product_of_the_marginals():
    assert draw(Sampling(steps=1))[0, 0, 0] == pytest.approx(0.6 * 0.5 * 0.4, abs=0.03)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"top_k": 2}, {0: 2 / 3, 1: 1 / 3}),
        ({"top_p": 0.5}, {0: 1}),
        ({"top_p": 0.8}, {0: 2 / 3, 1: 1 / 3}),
        ({"top_k": 2, "top_p": 0.65}, {0: 1}),
        ({"temperature": 0}, {0: 1}),
        ({"temperature": 0.5}, {0: 36 / 46, 1: 9 / 46, 2: 1 / 46}),
    ],
)
def test_temperature_top_k_and_top_p(options, shares):
    expected = {(token,): share for token, share in shares.items()}
    assert draw(Sampling(**options), start=(HOLE,)) == pytest.approx(expected, abs=0.04)


def test_top_p_keeps_the_shares_within_a_nucleus_that_most_draws_miss():
    weights, count = torch.arange(1.0, 102), 20_000  # the top 5 are the first to pass 9%
    states = [state_of([100] * 500, 100, seed, context=1000) for seed in range(count // 500)]
    texts, _ = fill(states, Sampling(block_len=500, steps=1, top_p=0.09), Constant(weights.log()))
    shares, kept = np.bincount(np.ravel(texts)) / count, weights[95:100].numpy()
    assert not shares[:95].any()
    assert shares[95:] == pytest.approx(kept / kept.sum(), abs=0.01)


@pytest.mark.parametrize(("strategy", "passes"), [("confidence", 3), ("threshold", 2)])
def test_threshold_decoding_reveals_all_that_are_sure(strategy, passes):
    sampling = Sampling(strategy, threshold=0.55, temperature=0)
    assert fill([state_of([HOLE] * 3, HOLE)], sampling) == ([[0, 0, 1]], passes)


def test_end_of_text_ends_the_sequence():
    assert set(draw(Sampling(), 40, stop_ids=[1])) <= {(0, 0), (), (0,), (2, 0, 0)}


def test_the_first_token_that_is_drawn_without_a_prompt_can_be_kept_from_being_an_end():
    sampling = Sampling(front=1, starts_with_text=True)
    assert set(draw(sampling, 20, stop_ids=[1])) <= {(0, 0), (0,), (2, 0, 0)}


@pytest.mark.parametrize("strategy", ["ancestral", "confidence", "threshold"])
@pytest.mark.parametrize("cache", [False, True])
def test_a_prompt_decodes_the_same_alone_and_in_a_ragged_batch(strategy, cache):
    network, sampling = small_network(), Sampling(strategy, 5, cache=cache)
    prompts = [[1, 2, 3] + [MASK] * 12, [MASK] * 4, [7] * 30 + [MASK] * 9 + [8] * 30]

    def run(some):
        return fill([state_of(tokens, MASK, context=24) for tokens in some], sampling, network)[0]

    together = run(prompts)
    assert together == [run([prompt])[0] for prompt in prompts]
    for prompt, filled in zip(prompts, together, strict=True):
        assert all(
            new != MASK and old in (new, MASK) for old, new in zip(prompt, filled, strict=True)
        )


@pytest.mark.parametrize(("layers", "cache"), [(1, True), (2, True), (2, False)])
def test_the_cache_is_exact_until_the_block_changes_and_for_one_layer_always(layers, cache):
    network, state = small_network(n_layers=layers), state_of([1, 2, 3, MASK, MASK, MASK, 4], MASK)
    task = Task(diffusion_decoder(state, Sampling("confidence", 3, top_k=1, cache=cache)), 7)
    advance, are_exact = task.advance, []

    def compare(answer):
        if answer.tokens:
            tokens, places = torch.tensor(state.tokens), torch.tensor(state.masked).nonzero()[:, 0]
            batch = Batch(tokens, Spans.of([7]), places, places, places)
            logits = network.logits(network.scored_states(batch, Kernels()), Kernels())
            exact = logits.softmax(dim=1).amax(dim=1).tolist()
            are_exact.append(answer.chances == pytest.approx(exact, abs=1e-6))
        advance(answer)

    task.advance = compare
    Runner(network, Kernels()).run([task])
    assert are_exact == [True] + [layers == 1 or not cache] * 2
