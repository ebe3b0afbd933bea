"""Position skips, which show a span distances longer than itself (Zhu et al., PoSE)."""

from dataclasses import replace

import torch

from .attention import Spans

_SKIPS = 3


def stretch_positions(
    spans: Spans, stretch: float, generator: torch.Generator, shortest: int = 0
) -> Spans:
    """Jump at a few random places in each span, so that it covers up to `stretch` times its length.

    Positions still rise, and tokens that no jump parts stay neighbours. A span under `shortest`
    tokens keeps its positions.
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
