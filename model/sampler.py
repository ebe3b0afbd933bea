"""Generating text by denoising, one block after another, or left to right.

A decoder is a generator for one sequence: it yields queries and is sent logits. `decode` runs many
side by side, so a ragged batch needs no padding and no sequence can affect another.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Threshold decoding and the cache follow Fast-dLLM (Wu et al., 2025)."""

    strategy: Literal["ancestral", "confidence", "threshold"] = "ancestral"
    block_len: int = 32
    steps: int | None = None  # for each block; None reveals one token a step
    threshold: float = 0.9
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    cache: bool = True


@dataclass
class Decoding:
    """A sequence as it fills in. Only the positions that are `masked` ever change."""

    tokens: Tensor
    masked: Tensor
    generator: torch.Generator
    context: int  # the most tokens that the network is shown at once
    banned: Sequence[int] = ()
    stop_id: int | None = None  # the sequence ends before it


@dataclass(frozen=True)
class Query:
    """Asks for the logits at `wanted`.

    Queries that share a `cache` differ only within `block`, so a denoiser may keep in it what it
    computed for the rest.
    """

    tokens: Tensor
    wanted: Tensor
    block: slice = field(default_factory=lambda: slice(None))
    cache: list[tuple[Tensor, Tensor]] | None = None


Decoder = Generator[Query, Tensor, None]


def decode(
    decoders: Sequence[Decoder],
    predict: Callable[[Sequence[Query]], Sequence[Tensor]],
    on_step: Callable[[], None] = lambda: None,
) -> None:
    waiting = {d: query for d in decoders if (query := next(d, None)) is not None}
    while waiting:
        for decoder, logits in zip(list(waiting), predict(list(waiting.values())), strict=True):
            try:
                waiting[decoder] = decoder.send(logits)
            except StopIteration:
                del waiting[decoder]
        on_step()


def diffusion_decoder(state: Decoding, sampling: Sampling) -> Decoder:
    block_len = min(sampling.block_len, max(state.context // 2, 1))
    while state.masked.any():
        start = int(state.masked.nonzero()[0])
        stop = min(start + block_len, len(state.tokens))
        # The network always sees some way past the block. In training, end-of-text is the last
        # token of a span, so a block at the very end of what it sees would be cut short.
        ahead = min(len(state.tokens) - stop, block_len if state.stop_id is not None else math.inf)
        room = state.context - (stop - start)
        last = stop + int(min(ahead, max(room // 2, room - start)))
        yield from _fill_block(
            state, sampling, slice(max(last - state.context, 0), last), start, stop
        )


def _fill_block(
    state: Decoding, sampling: Sampling, window: slice, start: int, stop: int
) -> Decoder:
    block = slice(start - window.start, stop - window.start)
    cache: list[tuple[Tensor, Tensor]] | None = [] if sampling.cache else None
    shown = state.tokens[window]  # a view, which keeps its length if the sequence is cut
    steps_left = sampling.steps
    while len(open_places := start + state.masked[start:stop].nonzero()[:, 0]):
        if sampling.strategy == "ancestral":
            open_places = _ancestral_choice(open_places, steps_left, state.generator)
        if len(open_places):
            logits = yield Query(shown, open_places - window.start, block, cache)
            tokens, confidence = _draw(logits, state, sampling)
            chosen = _surest(confidence, sampling, steps_left)
            _reveal(state, open_places[chosen], tokens[chosen])
        steps_left = steps_left and max(steps_left - 1, 1)


def _ancestral_choice(places: Tensor, steps_left: int | None, generator: torch.Generator) -> Tensor:
    """From rate t to s, each token is revealed with probability (t - s) / t.

    One at a time in a random order is the limit of that, with no error from discrete steps.
    """
    lots = torch.rand(len(places), generator=generator, dtype=torch.float64)
    return places[lots.argmin()[None]] if steps_left is None else places[lots * steps_left < 1]


def _surest(confidence: Tensor, sampling: Sampling, steps_left: int | None) -> Tensor:
    if sampling.strategy == "ancestral":
        return torch.arange(len(confidence))
    count = math.ceil(len(confidence) / steps_left) if steps_left else 1
    if sampling.strategy == "threshold":
        count = max(count, int((confidence >= sampling.threshold).sum()))
    return confidence.argsort(descending=True, stable=True)[:count]


def _reveal(state: Decoding, places: Tensor, tokens: Tensor) -> None:
    state.tokens[places], state.masked[places] = tokens, False
    if state.stop_id is not None and len(ends := places[tokens == state.stop_id]):
        end = int(ends.min())
        state.tokens, state.masked = state.tokens[:end], state.masked[:end]


def causal_decoder(state: Decoding, sampling: Sampling) -> Decoder:
    """For a model that predicts the next token. The first position must not be masked."""
    while state.masked.any():
        place = int(state.masked.nonzero()[0])
        shown = state.tokens[max(place - state.context, 0) : place]
        logits = yield Query(shown, torch.tensor([len(shown) - 1]))
        _reveal(state, torch.tensor([place]), _draw(logits, state, sampling)[0])


def _draw(logits: Tensor, state: Decoding, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and the probability that the model itself gives it.

    The draw is in float64: float32 noise has truncated tails, which acts as a lower temperature.
    """
    logits = logits.cpu().index_fill(1, torch.tensor(state.banned, dtype=torch.long), -torch.inf)
    if sampling.temperature == 0:
        tokens = logits.argmax(dim=1, keepdim=True)
    else:
        kept, ids = logits, None
        if sampling.top_k is not None:
            kept, ids = logits.topk(min(sampling.top_k, logits.shape[1]))
        probabilities = (kept.double() / sampling.temperature).softmax(dim=1)
        tokens = _from_nucleus(probabilities, sampling.top_p, state.generator)
        tokens = tokens if ids is None else ids.gather(1, tokens)
    return tokens[:, 0], (logits.gather(1, tokens)[:, 0] - logits.logsumexp(dim=1)).exp()


def _from_nucleus(probabilities: Tensor, top_p: float, generator: torch.Generator) -> Tensor:
    """[rows, 1]. Top-p with no sort: a draw from outside is made again among likelier tokens."""
    totals = probabilities.cumsum(dim=1)
    lots = torch.rand(len(totals), 1, generator=generator, dtype=torch.float64)
    tokens = torch.searchsorted(totals, lots * totals[:, -1:], right=True)
    if top_p < 1:
        likelier = probabilities.where(probabilities > probabilities.gather(1, tokens), 0)
        if (outside := likelier.sum(dim=1) >= top_p).any():
            tokens[outside] = _from_nucleus(likelier[outside], top_p, generator)
    return tokens
