import itertools
import math

import numpy as np
import pytest
import torch

from clanker.data.rows import Rows
from clanker.evaluation.bound import EvalSet, token_losses
from clanker.model import (
    Batch,
    BlockDiffusion,
    Causal,
    Diffusion,
    Kernels,
    Masking,
    Spans,
    causal_batch,
    cut_spans,
)
from tests.support.networks import (
    MASK,
    VOCAB,
    gradients,
    random_batch,
    relative_error,
    small_network,
)

DIFFUSION = Diffusion(mask_id=MASK, eot_id=MASK - 1)
BYTES = np.full(VOCAB, 2)


def bound(network, documents, seq_len, tokens, part_tokens=None, seed=0):
    eval_set = EvalSet.of(Rows.of_documents(documents), seq_len, tokens, DIFFUSION, seed)
    losses = token_losses(network, Kernels(), eval_set.scoring.batch, part_tokens=part_tokens)
    return eval_set.bound(losses, BYTES)


def random_documents(count, longest):
    rng = np.random.default_rng(0)
    return [rng.integers(MASK, size=rng.integers(1, longest)) for _ in range(count)]


def test_a_uniform_predictor_scores_ln_v():
    network = small_network()
    network.head.data.zero_()
    result = bound(network, random_documents(20, 90), 32, 10_000)
    assert result.nelbo == pytest.approx(math.log(VOCAB - 1))  # the mask is no candidate
    assert result.perplexity == pytest.approx(VOCAB - 1)
    assert result.bits_per_byte == pytest.approx(math.log2(VOCAB - 1) / 2)


def test_at_length_4_the_estimator_matches_enumeration():
    network, text, exact = small_network(), torch.tensor([3, 1, 4, 15]), 0.0
    network.head.data *= 4
    for count in range(1, 5):
        for places in map(torch.tensor, itertools.combinations(range(4), count)):
            batch = Batch(
                text.index_fill(0, places, MASK), Spans.of([4]), places, text[places], places
            )
            # The integral over t of t^k (1-t)^(4-k) / t, for each of the four tokens.
            weight = math.factorial(count - 1) * math.factorial(4 - count) / math.factorial(4) / 4
            exact += weight * float(network.losses(batch, Kernels()).sum())
    estimate = bound(network, [text.numpy()] * 20_000, 4, 80_000)
    assert estimate.stderr < 0.02
    assert estimate.nelbo == pytest.approx(exact, abs=3.5 * estimate.stderr)


def test_batch_size_does_not_move_the_bound():
    network, documents = small_network(), random_documents(60, 90)
    results = [
        bound(network, documents, 32, 3000, part_tokens).nelbo for part_tokens in (1, 100, 10_000)
    ]
    assert results == pytest.approx([results[0]] * 3, rel=1e-6)


def test_the_standard_error_is_the_spread_over_masks():
    """With a loss that rises with the mask rate, as a real one does, and uneven documents."""
    documents, estimates, errors = random_documents(400, 300), [], []
    for seed in range(60):
        eval_set = EvalSet.of(Rows.of_documents(documents), 256, 100_000, DIFFUSION, seed)
        lengths, span_of = torch.tensor(eval_set.spans.lengths), eval_set.scoring.span_of
        rates = (span_of.bincount() / lengths)[span_of]
        noise = torch.randn(len(rates), generator=torch.Generator().manual_seed(seed))
        estimate, error = eval_set.mean_and_stderr(eval_set.span_bounds(2 + 4 * rates + 2 * noise))
        estimates.append(estimate)
        errors.append(error)
    assert np.mean(errors) == pytest.approx(np.std(estimates), rel=0.25)
    mean_rate = float((lengths + 1).sum() / lengths.sum()) / 2  # k is uniform on 1..L
    assert np.mean(estimates) == pytest.approx(2 + 4 * mean_rate, abs=0.01)


def test_rates_are_stratified_and_stay_in_their_range():
    batch = random_batch([1000] * 10, masking=Masking((0.2, 0.7)))
    counts = sorted((batch.tokens == MASK).view(10, 1000).sum(dim=1).tolist())
    assert all(200 + 50 * index < count <= 250 + 50 * index for index, count in enumerate(counts))
    assert float(batch.weights.sum()) == pytest.approx(1)


def test_a_span_predicts_past_its_end_but_not_past_its_documents():
    documents = torch.tensor([5, 2])
    lengths = cut_spans(documents, 3)
    batch = causal_batch(torch.arange(7), lengths, documents)
    assert lengths.tolist() == [3, 2, 2]
    assert (batch.scored.tolist(), batch.targets.tolist()) == ([0, 1, 2, 3, 5], [1, 2, 3, 4, 6])


@pytest.mark.parametrize("objective", [Causal, Diffusion, BlockDiffusion])
def test_leaving_out_a_rows_padding_changes_no_gradient(objective):
    scored = np.isin(np.arange(64), [*range(5, 14), *range(20, 26)])
    rows = Rows(np.arange(64) % 40, np.array([15, 12, 37]), scored)
    generator = torch.Generator().manual_seed(0)
    batch = objective(mask_id=MASK, eot_id=48).training_batch(rows, 64, 64, generator)
    network, shorter = small_network(), batch.without_padding()
    assert len(shorter.tokens) == 32
    both = (gradients(network, each, Kernels()) for each in (shorter, batch))
    assert relative_error(*both) < 1e-4
