"""Decoding on a causal context, against passes with no cache."""

import itertools
from collections import Counter

import pytest
import torch
from clanker.model.batch import NoisyStream
from clanker.model.block_attention import BlockLayout
from clanker.model.decode import causal as decoders

from clanker.model import Batch, BlockDiffusion, Kernels, Runner, Sampling, Spans
from clanker.recipe.objectives import KINDS
from tests.support.decoding import finish, state_of
from tests.support.networks import MASK, few_words_network, small_network

EOT = MASK - 1
OBJECTIVE = BlockDiffusion(mask_id=MASK, eot_id=EOT, block_len=4)
FEW_WORDS = range(3, EOT)  # banned, so that drafts are often right


def generate(network, prompts, count, sampling, context=64, seeds=None, **options):
    states = [
        state_of([*prompt, *[MASK] * count], MASK, seed, context, **options)
        for prompt, seed in zip(prompts, seeds or itertools.repeat(0), strict=False)
    ]
    return finish(Runner(network, Kernels(torch.float64)), OBJECTIVE.decoder, states, sampling)


def next_logits(network, tokens):
    batch = OBJECTIVE.probe(torch.tensor([*tokens, 0]), len(tokens), len(tokens) + 1)
    kernels = Kernels(torch.float64)
    return network.logits(network.scored_states(batch, kernels), kernels)[0].detach()


@pytest.mark.parametrize("prompt", [[], [7], [*range(20)]])
def test_the_cache_is_exact_however_the_prompt_is_fed(prompt, monkeypatch):
    monkeypatch.setattr(decoders, "_PREFILL_TOKENS", 6)
    network, expected = small_network(adapter_rank=2).double(), list(prompt)
    for _ in range(12):
        expected.append(int(next_logits(network, expected).argmax()))
    assert generate(network, [prompt], 12, Sampling("causal", temperature=0))[0] == [expected]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("context", [64, 9])
@pytest.mark.parametrize("adapter_rank", [0, 2])
def test_speculation_writes_the_causal_text_in_fewer_passes(temperature, context, adapter_rank):
    network, prompts = few_words_network(adapter_rank=adapter_rank), [[], [1], [2, 0, 1] * 5]
    (causal, passes), (speculative, fewer) = (
        generate(
            network,
            prompts,
            40,
            Sampling(name, temperature=temperature),
            context,
            banned=[*FEW_WORDS, EOT],
        )
        for name in ("causal", "speculative")
    )
    assert speculative == causal and fewer < 0.8 * passes


@pytest.mark.parametrize("strategy", ["causal", "speculative", "confidence"])
def test_with_no_cache_the_whole_text_is_run_again_and_gives_the_same(strategy):
    network, fed = few_words_network(), []
    network.embed_tokens.register_forward_hook(lambda _, ids, out: fed.append(len(out)))
    cached = generate(network, [[1] * 30], 12, Sampling(strategy))[0]
    with_cache = sum(fed)
    assert generate(network, [[1] * 30], 12, Sampling(strategy, cache=False))[0] == cached
    assert sum(fed) - with_cache >= with_cache + 2 * 29


def test_at_a_temperature_speculation_has_the_causal_distribution(monkeypatch):
    monkeypatch.setattr("clanker.model.decode.runner._SPECULATION_TOKENS", 10**6)
    network, count, expected = few_words_network(n_layers=1), 1200, Counter()
    for words in itertools.product([0, 1, 2, EOT], repeat=3):
        probability = 1.0
        for place, word in enumerate(words):
            logits = next_logits(network, [1, *words[:place]]) / 3
            logits[FEW_WORDS.start : FEW_WORDS.stop] = -torch.inf
            probability *= float(logits.softmax(0)[word])
        expected[tuple(itertools.takewhile(lambda word: word != EOT, words))] += probability
    sampling, options = (
        Sampling("speculative", temperature=3),
        {"banned": FEW_WORDS, "stop_ids": [EOT]},
    )
    texts, _ = generate(network, [[1]] * count, 3, sampling, seeds=range(count), **options)
    seen = Counter(tuple(text[1:]) for text in texts)
    assert sorted(expected.values())[-4] > 0.04
    assert {key: seen[key] / count for key in expected} == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize("adapter_rank", [0, 2])
def test_a_block_is_denoised_with_the_logits_that_training_gives_it(adapter_rank):
    network, kernels = small_network(adapter_rank=adapter_rank).double(), Kernels(torch.float64)
    (text,), passes = generate(network, [[3, 1, 4]], 12, Sampling(steps=1, temperature=0))
    tokens, starts, spans = (
        torch.tensor(text),
        torch.tensor([3, 7, 11]),
        Spans.of([15], causal=True),
    )
    blocks = tokens[3:].view(3, 4).index_fill(1, torch.arange(1, 4), MASK)
    scored = torch.arange(12).view(3, 4)[:, :3].flatten()
    noisy = NoisyStream(blocks, BlockLayout.of(starts, 4, spans), scored, scored, scored)
    states = network.scored_states(Batch(tokens, spans, starts - 1, starts, starts, noisy), kernels)
    firsts, others = network.logits(states, kernels).argmax(dim=1).split([3, 9])
    assert torch.cat([firsts[:, None], others.view(3, 3)], dim=1).flatten().tolist() == text[3:]
    assert passes == 6


@pytest.mark.parametrize("strategy", KINDS["block"].strategies)
def test_a_prompt_decodes_the_same_alone_and_in_a_ragged_batch(strategy):
    network, prompts = few_words_network(adapter_rank=2), [[1, 2, 0], [], [2] * 30]
    together = generate(network, prompts, 11, Sampling(strategy), 16)[0]
    assert together == [
        generate(network, [each], 11, Sampling(strategy), 16)[0][0] for each in prompts
    ]
    assert MASK not in itertools.chain(*together)
