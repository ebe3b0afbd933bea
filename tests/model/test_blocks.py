"""Block diffusion: its attention, its bound, and what its batches hold."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.flash_stand_in import flash_on_cpu
from clanker.data.rows import Rows
from clanker.evaluation.bound import EvalSet
from clanker.model import (
    BlockDiffusion,
    Causal,
    Diffusion,
    Kernels,
    dense_attention,
    flash_attention,
)
from tests.support.networks import MASK, VOCAB, gradients, relative_error, small_network

EOT = MASK - 1
IDS = {"mask_id": MASK, "eot_id": EOT}
BYTES = np.ones(VOCAB)
DENSE = Kernels(attention=dense_attention)


def rows_of(lengths, whole=True, seed=0):
    rng = np.random.default_rng(seed)
    documents = [np.append(rng.integers(EOT, size=n - 1), EOT if whole else 0) for n in lengths]
    return Rows.of_documents(documents)


def conversations():
    """Two rows of 160, with prompts, several answers, a cut document and a lone end-of-text."""
    rows = rows_of([90, 1, 3, 66, 160])
    rows.tokens[-1] = 0
    for start, stop in ((0, 21), (40, 43), (44, 70), (88, 90), (160, 200), (300, 305)):
        rows.scored[start:stop] = False
    return rows


def batch_of(objective, rows, row_len, span=10**6, seed=0):
    return objective.training_batch(rows, row_len, span, torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("block_len", [2, 5, 8])
@pytest.mark.parametrize("rows", [rows_of([150, 1, 9, 160]), conversations()])
def test_both_fast_forms_match_the_dense_mask_gradients_included(block_len, rows):
    objective = BlockDiffusion(**IDS, block_len=block_len, draft_share=0.3)
    network, whole = small_network(), batch_of(objective, rows, 160)
    for batch in (whole, whole.part(160, 320), whole.within(37)):
        expected = gradients(network, batch, DENSE)
        assert relative_error(gradients(network, batch, Kernels()), expected) < 1e-4
        with flash_on_cpu():
            flash = gradients(network, batch.scaled(256), Kernels(torch.float16, flash_attention))
        assert 1e-5 < relative_error([x / 256 for x in flash], expected) < 0.01


@pytest.mark.parametrize("adapter_rank", [0, 2])
@pytest.mark.parametrize("rows", [rows_of([150, 1, 9, 160]), conversations()])
def test_the_flash_form_matches_it_when_compiled_and_padded(adapter_rank, rows):
    batch = batch_of(BlockDiffusion(**IDS, block_len=5), rows, 160).with_capacity(0.6)
    batch = replace(batch, noisy=replace(batch.noisy, capacity=0.9))
    network = small_network(adapter_rank=adapter_rank)
    kernels = Kernels(torch.float16, flash_attention, "eager", recompute=True)
    with flash_on_cpu():
        flash = gradients(network, batch.scaled(256), kernels)
    assert relative_error([x / 256 for x in flash], gradients(network, batch, DENSE)) < 0.01


def test_far_keys_are_copied_only_where_a_span_has_several_answers():
    plain, talks = (
        batch_of(BlockDiffusion(**IDS), rows, 160).noisy.layout
        for rows in (rows_of([150, 1, 9, 160]), conversations())
    )
    assert plain.far_keys is None and talks.far_keys is not None


@pytest.mark.parametrize("adapter_rank", [0, 2])
def test_parts_recomputation_and_padding_for_the_compiler_change_no_gradient(adapter_rank):
    objective = BlockDiffusion(**IDS, causal_weight=0 if adapter_rank else 0.5, distill=(0.9, 0.4))
    network, rows = small_network(adapter_rank=adapter_rank), conversations()
    rows.scored[:160] = False  # a part with no block at all
    batch = batch_of(objective, rows, 160)
    expected = gradients(network, batch, Kernels())
    parts = [gradients(network, batch.part(start, start + 160), Kernels()) for start in (0, 160)]
    assert relative_error(map(sum, zip(*parts, strict=True)), expected) < 1e-4
    for kernels in (Kernels(recompute=True), Kernels(compiler="eager")):
        assert relative_error(gradients(network, batch, kernels), expected) < 1e-4


def test_distillation_is_the_cross_entropy_against_the_mixture():
    objective = BlockDiffusion(**IDS, causal_weight=0, draft_share=0.5, distill=(0.9, 0.4))
    network, batch = small_network(adapter_rank=2), batch_of(objective, rows_of([32]), 32)
    noisy, everywhere = batch.noisy, torch.arange(32)
    states = network.scored_states(replace(batch, scored=everywhere), Kernels())
    parent, student = network.logits(states, Kernels())[:, :MASK].split([32, len(noisy.scored)])
    shares = noisy.distilled[:, None]
    assert sorted(set(shares.flatten().tolist()) - {0}) == pytest.approx([0.4, 0.9])
    taught = parent[noisy.layout.places()[noisy.scored].clamp(max=31)].softmax(dim=1)
    wanted = shares * taught + (1 - shares) * F.one_hot(noisy.targets, MASK)
    expected = F.cross_entropy(student, wanted, reduction="none") @ noisy.weights.float()
    assert network(batch, Kernels()).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_noisy_position_never_sees_what_it_predicts_nor_anything_later():
    network = small_network()
    batch = batch_of(BlockDiffusion(**IDS, draft_share=0.3), rows_of([64], whole=False), 64)
    noisy, count = batch.noisy, len(batch.scored)
    shown = F.pad(noisy.tokens, (0, 1), value=MASK)[noisy.scored // 8, noisy.scored % 8 + 1]
    assert (shown == MASK).all()
    before = network.losses(batch, Kernels())[count:]
    start = int(noisy.layout.starts[3])
    changed = replace(batch, tokens=torch.cat([batch.tokens[:start], batch.tokens[start:] * 0]))
    same = network.losses(changed, Kernels())[count:] == before
    assert torch.equal(same, noisy.scored // 8 <= 3)


def test_only_answers_are_masked_or_scored():
    rows = conversations()
    rows.tokens[~rows.scored & (rows.tokens != EOT)] = 1
    rows.tokens[rows.scored & (rows.tokens == 1)] = 2
    for objective, seed in itertools.product((Diffusion, Causal, BlockDiffusion), range(12)):
        batch = batch_of(objective(**IDS), rows, 160, seed=seed)
        streams = [batch, batch.noisy] if batch.noisy else [batch]
        assert all(len(each.targets) and 1 not in each.targets for each in streams)
        assert sum(float(each.weights.sum()) for each in streams) == pytest.approx(1)
        assert len(batch.tokens) == 320 and 160 in batch.spans.offsets


def test_the_grid_moves_so_that_a_block_begins_anywhere():
    objective, rows = BlockDiffusion(**IDS), rows_of([40])
    starts = {
        start
        for seed in range(60)
        for start in batch_of(objective, rows, 40, seed=seed).noisy.layout.starts.tolist()
    }
    assert starts == set(range(39))


@pytest.mark.parametrize("objective", [Causal(**IDS), BlockDiffusion(**IDS, block_len=3)])
def test_whole_documents_of_any_length_have_a_probability_of_at_most_one(objective):
    """The cost of a document's length is in the score. Two words make every document countable."""
    network, longest = small_network(), 5
    network.head.data[2:EOT] = 0
    network.head.data[[0, 1, EOT]] *= 2
    texts = [w for n in range(longest) for w in itertools.product(range(2), repeat=n)]
    rows = Rows.of_documents(np.array([*words, EOT]) for words in texts for _ in range(64))
    eval_set = EvalSet.of(rows, 64, len(rows.tokens), objective)
    losses = eval_set.losses(network, Kernels())
    nats = (eval_set.span_bounds(losses) * torch.tensor(rows.lengths)).view(-1, 64).mean(dim=1)
    assert 0 < float((-nats).exp().sum()) < 1

    network.head.data.zero_()
    bound = eval_set.bound(eval_set.losses(network, Kernels()), BYTES)
    assert bound.causal_nll == pytest.approx(math.log(VOCAB - 1))
    # Each token pays in full, and so does the padding of a document's last block.
    padded = [n if n % 3 == 1 else math.ceil(n / 3) * 3 for n in rows.lengths]
    paid = sum(padded) / len(rows.tokens) if isinstance(objective, BlockDiffusion) else 1
    assert bound.nelbo == pytest.approx(paid * math.log(VOCAB - 1))


def test_the_causal_loss_is_that_of_one_token_at_a_time():
    network, rows, objective = small_network(), rows_of([7, 12]), BlockDiffusion(**IDS)
    expected = 0.0
    for document in torch.tensor(rows.tokens).split([7, 12]):
        for place in range(len(document)):
            expected += float(network.losses(objective.probe(document, place, place + 1), DENSE))
    eval_set = EvalSet.of(rows, 64, 19, objective)
    bound = eval_set.bound(eval_set.losses(network, Kernels()), BYTES)
    assert bound.causal_nll == pytest.approx(expected / 19)


def test_in_diffusion_a_spans_end_says_nothing_of_a_documents():
    """As many of a short document's spans end at each place, within its text or past it."""
    rows, ends = rows_of([20, 236]), []
    rows.tokens[-1] = 0
    for seed in range(1500):
        batch = batch_of(Diffusion(**IDS), rows, 256, seed=seed)
        text = batch.tokens.index_put((batch.scored,), batch.targets)
        length = batch.spans.lengths[0]
        shown = min(length, 19)
        assert len(text) == 256 and torch.equal(text[:shown], torch.tensor(rows.tokens[:shown]))
        assert (text[19:length] == EOT).all()
        ends.append(length)
    counts = np.histogram(ends, bins=[1, 22, 43, 64, 85])[0]
    assert counts == pytest.approx([1500 / 4] * 4, rel=0.15) and ends.count(20) < 35
