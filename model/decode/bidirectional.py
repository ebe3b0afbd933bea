"""Generating with attention both ways: one block after another, within a window of the text.

The cache is an approximation here, since what lies outside a block does not see the block fill in.
It is refreshed at each block's first step, or at every step where the sampling asks for no cache.
"""

import math
from collections.abc import Generator, Sequence

from .denoising import fill_block
from .queries import Answer, Decoder, Draw, Layout, Prefill, Query, Question
from .sequence import Decoding, Sampling

_BLOCK_LEN = 32


def diffusion_decoder(state: Decoding, sampling: Sampling) -> Decoder:
    block_len = min(sampling.block_len or _BLOCK_LEN, max(state.context // 2, 1))
    while (start := state.first_open()) is not None:
        stop = min(start + block_len, len(state.tokens))
        # The network always sees some way past the block. A model that did not learn where
        # documents end takes the last token that it sees for end-of-text.
        ahead = min(len(state.tokens) - stop, block_len if state.stop_ids else math.inf)
        room = state.context - (stop - start)
        last = stop + int(min(ahead, max(room // 2, room - start)))
        window = slice(max(last - state.context, 0), last)
        yield from _fill_in_window(state, sampling, window, slice(start, stop))


def _fill_in_window(state: Decoding, sampling: Sampling, window: slice, block: slice) -> Decoder:
    # Views, which see the block fill in, and keep their lengths if the sequence is cut.
    shown, fed = state.tokens[window], state.tokens[block]
    layout = Layout.block(len(fed), is_noisy=False)
    is_stale = True

    def ask(draws: Sequence[Draw]) -> Generator[Question, Answer, Answer]:
        nonlocal is_stale
        if is_stale and len(shown) > len(fed):
            yield Prefill(shown, 0, is_causal=False)
        is_stale = not sampling.cache
        return (yield Query(fed, block.start - window.start, len(shown), layout, sampling, draws))

    return fill_block(state, sampling, block, ask)
