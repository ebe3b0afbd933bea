"""Decoders, run by the product's own runner."""

import numpy as np
import torch

from clanker.model import Decoding, Task


def state_of(tokens, mask_id, seed=0, context=64, banned=(), stop_ids=()):
    tokens, generator = np.array(tokens, np.int64), torch.Generator().manual_seed(seed)
    return Decoding(
        tokens, tokens == mask_id, generator, context, frozenset(banned), frozenset(stop_ids)
    )


def finish(runner, decoder, states, sampling):
    """The finished sequences, and the most passes that one of them took."""
    tasks = [Task(decoder(state, sampling), len(state.tokens)) for state in states]
    runner.run(tasks)
    return [state.tokens.tolist() for state in states], max(task.passes for task in tasks)
