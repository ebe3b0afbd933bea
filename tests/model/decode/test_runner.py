"""The pooled cache, the padded and replayed pass, and the draw's tails."""

import itertools

import numpy as np
import pytest
import torch
from clanker.model.decode import cache, passes
from clanker.model.decode.draw import draw
from clanker.model.projection import linear

from benchmarks.graph_stand_in import graphs_on_cpu
from clanker.model import BlockDiffusion, Diffusion, Graphs, Kernels, Runner, Sampling, Task
from tests.support.decoding import finish, state_of
from tests.support.networks import MASK, few_words_network, small_network

CPU, KERNELS = torch.device("cpu"), Kernels(torch.float64)
BLOCKS = BlockDiffusion(mask_id=MASK, eot_id=MASK - 1, block_len=4)
BOTH_WAYS = Diffusion(mask_id=MASK, eot_id=MASK - 1)
WAYS = [
    (BLOCKS, Sampling("causal", temperature=0)),
    (BLOCKS, Sampling("speculative", top_p=0.9)),
    (BLOCKS, Sampling("threshold", top_k=3, threshold=0.3)),
    (BLOCKS, Sampling("speculative", temperature=0.5)),
    (BOTH_WAYS, Sampling("ancestral", block_len=5, steps=2)),
]


@pytest.fixture
def graphs():
    with graphs_on_cpu():
        yield Graphs(CPU)


def mixed_jobs(count):
    """Each has its own decoder, length and banned tokens. One is longer than a new cache."""
    for number, (objective, sampling) in zip(range(count), itertools.cycle(WAYS), strict=False):
        prompt = [1, 2, 0] * (150 if number == 6 else number % 4)
        tokens, banned = prompt + [MASK] * (5 + number * 7 % 11), range(3 + number, MASK)
        state = state_of(tokens, MASK, number, 512, banned)
        yield state, Task(objective.decoder(state, sampling), len(tokens))


@pytest.mark.parametrize("replayed", [False, True])
def test_sequences_that_join_and_leave_get_the_text_that_they_get_alone(replayed, graphs):
    network, alone = few_words_network(adapter_rank=2), []
    # Attention both ways feeds masks as clean tokens, which no model with an adapter does.
    network.adapter_mask.data = network.embed_tokens.weight.data[MASK]
    for state, task in mixed_jobs(12):
        Runner(network, KERNELS).run([task])
        alone.append(state.tokens.tolist())

    runner = Runner(network, KERNELS, graphs if replayed else None)
    states, tasks = zip(*mixed_jobs(12), strict=True)
    for step in itertools.count():
        if step == 9:
            assert tasks[3].query is not None
            runner.cancel([tasks[3]])
        if all(task.query is None for task in tasks):
            break
        runner.step(tasks[: 1 + step // 2])
    together = [state.tokens.tolist() for state in states]
    assert MASK in together.pop(3) and together == alone[:3] + alone[4:]
    assert not runner.cache.owners and not any(layer.any() for layer in _places(runner))


def _places(runner):
    return [layer[:, :, :, 1:] for layer in runner.cache.layers]


def test_a_batch_takes_one_attention_call_a_layer_and_few_graphs(graphs, monkeypatch):
    calls, sdpa = [], passes.sdpa
    monkeypatch.setattr(passes, "sdpa", lambda q, *a, **k: calls.append(len(q)) or sdpa(q, *a, **k))
    runner = Runner(small_network(n_layers=2).double(), KERNELS, graphs)
    states = [state_of([1] + [MASK] * 30, MASK, seed) for seed in range(5)]
    assert finish(runner, BLOCKS.decoder, states, Sampling("causal"))[1] == 30
    assert len(runner.graphs) == 1
    assert calls == [6] * 4  # two layers, in the warm-up and in the capture


def test_speculation_narrows_and_then_stops_as_the_batch_grows(monkeypatch):
    shapes, drawing = [], passes.Passes.drawing
    monkeypatch.setattr(
        passes.Passes, "drawing", lambda *args: shapes.append(args[1]) or drawing(*args)
    )
    runner, widths, texts = Runner(few_words_network(), KERNELS), [], []
    for rows in (1, 12, 32):
        shapes.clear()
        states = [state_of([1] + [MASK] * 20, MASK, banned=range(3, MASK)) for _ in range(rows)]
        texts.append(finish(runner, BLOCKS.decoder, states, Sampling("speculative"))[0][0])
        widths.append(max(shape.width for shape in shapes))
    assert widths[0] > 21 >= widths[1] > widths[2] == 1
    assert texts[0] == texts[1] == texts[2]


def test_a_gpus_cache_may_take_half_of_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9e9, 24e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 14e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 13e9)
    assert cache.cache_limit_bytes(torch.device("cuda")) == 5e9


def test_sequences_wait_for_room_in_the_cache_and_a_lone_one_always_runs():
    runner, sizes, batches = Runner(small_network().double(), KERNELS), [], []

    def run(lengths):
        states = [state_of([1] * length + [MASK] * 3, MASK, context=4096) for length in lengths]
        tasks = [Task(BLOCKS.decoder(s, Sampling("causal")), len(s.tokens)) for s in states]
        runner.run(tasks, watch)
        assert not any(state.masked.any() for state in states)

    def watch(active):
        batches.append(len(active))
        sizes.append(sum(layer.nbytes for layer in runner.cache.layers))

    run([5] * 4)
    runner.cache.limit_bytes = limit = max(sizes)
    run([5] * 9 + [500, 500] + [5] * 3)
    assert (max(batches), max(sizes)) == (4, limit)
    runner.cache.limit_bytes = 0
    run([5, 5])
    assert batches[-1] == 1


def test_logits_that_are_not_finite_are_an_error_and_leave_nothing_in_the_cache(graphs):
    network = small_network(tie_embeddings=False).double()
    network.embed_tokens.weight.data[9] = torch.nan
    runner = Runner(network, KERNELS, graphs)

    def text(prompt):
        states = [state_of([*prompt, MASK, MASK], MASK, banned=[9])]
        return finish(runner, BLOCKS.decoder, states, Sampling("causal"))[0]

    before = text([1])
    with pytest.raises(FloatingPointError, match="not finite"):
        text([1, 2, 3, 9, 5])
    assert text([1]) == before


@pytest.mark.parametrize("method", ["sampled", "truncated"])
def test_a_token_with_one_chance_in_a_trillion_is_drawn_by_its_share_of_the_numbers(method):
    logits = torch.tensor([0, np.log(1e-12), 0, -np.inf], dtype=torch.float32).expand(4, -1)
    uniforms = [0.5 - 3e-13, 0.5, 0.5 + 3e-13, np.nextafter(1, 0)]
    settings = torch.tensor([[uniform, 1, 4, 1, 0] for uniform in uniforms], dtype=torch.float64)
    tokens, chances = draw(logits, settings, method)
    assert tokens.tolist() == [0, 1, 2, 2]
    assert chances.tolist() == pytest.approx([0.5, 5e-13, 0.5, 0.5], rel=1e-4, abs=0)


def test_a_cpus_faster_product_for_decoding_gives_the_plain_ones_numbers():
    x, weight = torch.randn(5, 512)[::2], torch.randn(384, 512)
    with torch.inference_mode():
        torch.testing.assert_close(linear(x, weight), x @ weight.T, atol=1e-3, rtol=0)


def test_attention_by_products_writes_the_text_of_the_fused_kernel(monkeypatch):
    monkeypatch.setattr("clanker.model.kernels._compile", lambda function, *_: function)
    calls, by_products = [], passes._by_products
    monkeypatch.setattr(
        passes, "_by_products", lambda *a, **k: calls.append(1) or by_products(*a, **k)
    )
    texts = []
    for kernels in (KERNELS, Kernels(torch.float64, compiler="inductor")):
        assert not calls
        states = [state_of([1, 2, 0] * n + [MASK] * 9, MASK, context=2048) for n in (2, 350)]
        runner = Runner(few_words_network(), kernels)
        texts.append(finish(runner, BLOCKS.decoder, states, Sampling("speculative"))[0])
    assert calls and texts[0] == texts[1]


def test_a_block_is_no_longer_than_the_context():
    runner, state = Runner(few_words_network(), KERNELS), state_of([1, MASK, MASK, MASK], MASK)
    finish(runner, BLOCKS.decoder, [state], Sampling("ancestral", block_len=10**12))
    assert not state.masked.any()
