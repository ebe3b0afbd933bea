"""How likely a continuation is after a context, which is never masked."""

from collections.abc import Sequence

import torch

from clanker.evaluation.bound import token_losses
from clanker.inference.loaded_model import LoadedModel
from clanker.serialization.hashes import derive_seed

_ROOM_AFTER = 4  # for the masks that an objective may show after the answer


def log_likelihood(model: LoadedModel, context: Sequence[int], answer: Sequence[int]) -> float:
    """Exact for a model with a causal mode, and for one token. Otherwise a lower bound."""
    if not answer:
        return 0.0
    generator = torch.Generator().manual_seed(derive_seed("answer", len(answer)))
    shown = _end_of(model, context, answer)
    batch = model.objective.answer_batch(shown, torch.tensor(answer), generator)
    return -len(answer) * float(token_losses(model.network, model.kernels, batch) @ batch.weights)


def is_greedy(model: LoadedModel, context: Sequence[int], answer: Sequence[int]) -> bool:
    """Whether taking the likeliest token, from left to right, gives the answer."""
    tokens = torch.cat([_end_of(model, context, answer), torch.tensor(answer, dtype=torch.long)])
    for place in range(len(tokens) - len(answer), len(tokens)):
        logits = model.logits_of(model.objective.probe(tokens, place, len(tokens)))
        if int(logits[0].argmax()) != tokens[place]:
            return False
    return True


def _end_of(model: LoadedModel, context: Sequence[int], answer: Sequence[int]) -> torch.Tensor:
    room = max(model.files.window - len(answer) - _ROOM_AFTER, 0)
    return torch.tensor(context[max(len(context) - room, 0) :], dtype=torch.long)
