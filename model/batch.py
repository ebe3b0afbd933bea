"""What the network is shown in one step, and what it must predict, with which weight.

A batch is drawn for a whole optimizer step, and its weights sum to 1. Its parts' losses therefore
add up to the step's, however it is divided among micro-batches and ranks.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Spans
from .block_attention import BlockLayout

_SKIPS = 3  # in a stretched span

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class NoisyStream:
    """Partly masked copies of blocks of a batch's tokens. A position predicts the next token."""

    tokens: Tensor  # [blocks, block_len]
    layout: BlockLayout
    scored: Tensor  # [scored], rising indices into the flattened `tokens`
    targets: Tensor  # [scored]
    weights: Tensor  # [scored], float64
    distilled: Tensor | None = None  # [scored]: the clean stream's share of each target
    capacity: float = 1.0  # its padded length in compiled code, over the clean stream's

    def padding(self, clean_count: int) -> int:
        """The tokens that fill its capacity, in whole blocks."""
        block_len = self.layout.block_len
        blocks = max(int(self.capacity * clean_count) // block_len, len(self.tokens), 1)
        return (blocks - len(self.tokens)) * block_len

    def part(self, start: int, stop: int, spans: Spans) -> "NoisyStream":
        """The blocks that begin from token `start` to `stop`. `spans` are those tokens' own."""
        block_len = self.layout.block_len
        blocks = torch.searchsorted(self.layout.starts, torch.tensor([start, stop]))
        first, last = blocks.tolist()
        inside = slice(*torch.searchsorted(self.scored, blocks * block_len).tolist())
        return NoisyStream(
            self.tokens[first:last],
            BlockLayout.of(self.layout.starts[first:last] - start, block_len, spans),
            self.scored[inside] - first * block_len,
            self.targets[inside],
            self.weights[inside],
            None if self.distilled is None else self.distilled[inside],
        )

    def map(self, move: Move) -> "NoisyStream":
        scored, targets, weights = map(move, (self.scored, self.targets, self.weights))
        distilled = None if self.distilled is None else move(self.distilled)
        tokens, layout = move(self.tokens), self.layout.map(move)
        return NoisyStream(tokens, layout, scored, targets, weights, distilled, self.capacity)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens], as the network sees them
    spans: Spans
    scored: Tensor  # [scored], rising indices into `tokens`
    targets: Tensor  # [scored]
    weights: Tensor  # [scored], float64
    noisy: NoisyStream | None = None

    def part(self, start: int, stop: int) -> "Batch":
        """Tokens `start` to `stop`, which must be edges of spans."""
        edges = torch.tensor([start, stop])
        first_span, last_span = torch.searchsorted(self.spans.offsets, edges.int()).tolist()
        offsets = self.spans.offsets[first_span : last_span + 1] - start
        lengths = self.spans.lengths[first_span:last_span]
        spans = Spans(lengths, offsets, self.spans.positions[start:stop], self.spans.causal)
        inside = slice(*torch.searchsorted(self.scored, edges).tolist())
        scoring = (self.scored[inside] - start, self.targets[inside], self.weights[inside])
        noisy = self.noisy and self.noisy.part(start, stop, spans)
        return Batch(self.tokens[start:stop], spans, *scoring, noisy)

    def parts(self, most_tokens: int) -> list[tuple[int, int]]:
        """Starts and stops that cover the batch. A longer span is a part by itself."""
        edges = [0]
        for start, stop in itertools.pairwise(self.spans.offsets.tolist()):
            if stop - edges[-1] > most_tokens and start > edges[-1]:
                edges.append(start)
        return list(itertools.pairwise([*edges, len(self.tokens)]))

    def without_padding(self) -> "Batch":
        """The batch with little after its last span that has something to predict.

        It keeps a multiple of an eighth of its tokens, since ever new sizes would fragment memory.
        """
        used = [*self.scored[-1:], *(self.noisy.layout.starts[-1:] if self.noisy else ())]
        if not used:
            return self
        offsets, step = self.spans.offsets, max(len(self.tokens) // 8, 1)
        end = int(offsets[offsets > max(used)][0])
        stop = min(math.ceil(end / step) * step, len(self.tokens))
        edges = F.pad(offsets[offsets < stop], (0, 1), value=stop)
        spans = Spans(
            tuple(edges.diff().tolist()), edges, self.spans.positions[:stop], self.spans.causal
        )
        noisy = self.noisy and self.noisy.part(0, stop, spans)
        return replace(self, tokens=self.tokens[:stop], spans=spans, noisy=noisy)

    def within(self, longest: int) -> "Batch":
        """The same tokens and targets, with attention cut into spans of `longest`."""
        lengths = cut_spans(torch.tensor(self.spans.lengths), longest)
        spans = Spans.of(lengths, causal=self.spans.causal)
        noisy = self.noisy and self.noisy.part(0, len(self.tokens), spans)
        return replace(self, spans=spans, noisy=noisy)

    @property
    def noisy_share(self) -> float:
        """The noisy stream's length, over the clean one's."""
        return self.noisy.tokens.numel() / len(self.tokens) if self.noisy else 0.0

    def with_capacity(self, capacity: float) -> "Batch":
        """The same batch with that capacity for its noisy stream, less the blocks beyond it."""
        if (noisy := self.noisy) is None:
            return self
        if self.noisy_share > capacity:
            kept = int(capacity * len(self.tokens)) // noisy.layout.block_len
            noisy = noisy.part(0, int(noisy.layout.starts[kept]), self.spans)
        return replace(self, noisy=replace(noisy, capacity=capacity))

    def scaled(self, factor: float) -> "Batch":
        """The same batch with its loss multiplied by `factor`."""
        noisy = self.noisy and replace(self.noisy, weights=self.noisy.weights * factor)
        return replace(self, weights=self.weights * factor, noisy=noisy)

    def worst_case_for_memory(self, target: int) -> "Batch":
        """A batch of this shape that scores every position of its streams, each with no weight."""

        def everywhere(count: int) -> tuple[Tensor, Tensor, Tensor]:
            return torch.arange(count), torch.full((count,), target), torch.zeros(count).double()

        if self.noisy is None:
            return Batch(self.tokens, self.spans, *everywhere(len(self.tokens)))
        count = self.noisy.tokens.numel()
        distilled = None if self.noisy.distilled is None else torch.zeros(count)
        scored, targets, weights = everywhere(count)
        noisy = replace(
            self.noisy, scored=scored, targets=targets, weights=weights, distilled=distilled
        )
        clean_count = len(self.tokens) if len(self.scored) else 0
        return Batch(self.tokens, self.spans, *everywhere(clean_count), noisy)

    def map(self, move: Move) -> "Batch":
        scoring = (move(self.scored), move(self.targets), move(self.weights))
        noisy = self.noisy and self.noisy.map(move)
        return Batch(move(self.tokens), self.spans.map(move), *scoring, noisy)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: to_device(tensor, device))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU goes through pinned memory, so that the host does not wait for it."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def cut_spans(lengths: Tensor, longest: int) -> Tensor:
    """Cut each length into spans of `longest`, and a last one of what remains."""
    counts = (lengths + longest - 1) // longest
    spans = torch.full((int(counts.sum()),), longest)
    spans[counts.cumsum(0) - 1] = lengths - (counts - 1) * longest
    return spans


def stretch_positions(
    spans: Spans, stretch: float, generator: torch.Generator, shortest: int = 0
) -> Spans:
    """Jump at a few random places in each span, so that it covers up to `stretch` times its length.

    These are PoSE's position skips (Zhu et al.). Positions still rise, and tokens with no jump
    between them stay neighbours. A span under `shortest` tokens keeps its positions.
    """
    lengths = torch.tensor(spans.lengths)
    uniform_draws = torch.rand(2, len(lengths), _SKIPS, generator=generator, dtype=torch.float64)
    places = 1 + (uniform_draws[0] * (lengths[:, None] - 1)).long()
    shifts = (uniform_draws[1] * (stretch - 1) * lengths[:, None]).long() * (
        lengths[:, None] >= shortest
    )
    places, shifts = (x.sort().values.repeat_interleave(lengths, dim=0) for x in (places, shifts))
    passed = spans.positions[:, None] >= places
    return replace(spans, positions=spans.positions + (shifts * passed).amax(dim=1))
