"""How likely a continuation is after a context, which is never masked."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from clanker.evaluation.bound import token_losses
from clanker.inference.loaded_model import LoadedModel
from clanker.model import causal_batch, chunk_rows
from clanker.serialization.hashes import derive_seed

_ROOM_AFTER = 4  # for the masks that an objective may show after the answer
_PACK_TOKENS = {"cpu": 2048, "cuda": 16_384}

Pair = tuple[Sequence[int], Sequence[int]]  # a context and an answer


def score_answers(model: LoadedModel, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
    """Each answer's log-likelihood, and whether it is the greedy one."""
    results: dict[int, tuple[float, bool]] = {}
    pack: dict[int, Pair] = {}
    room = most = _PACK_TOKENS[model.device.type]
    for index, (context, answer) in enumerate(pairs):
        shown = _end_of(model, context, answer).tolist()
        if not (model.kind.has_causal_mode and shown and answer):
            results[index] = (
                log_likelihood(model, context, answer),
                is_greedy(model, context, answer),
            )
            continue
        pack[index], room = (shown, answer), room - len(shown) - len(answer)
        if room <= 0:
            results |= _in_one_pass(model, pack)
            pack, room = {}, most
    results |= _in_one_pass(model, pack) if pack else {}
    return [results[index] for index in range(len(pairs))]


@torch.no_grad()
def _in_one_pass(model: LoadedModel, pack: Mapping[int, Pair]) -> dict[int, tuple[float, bool]]:
    """Left to right, with each pair in a span of its own."""
    parts = [part for pair in pack.values() for part in pair]
    sizes = torch.tensor([len(part) for part in parts])
    tokens, lengths = (
        torch.tensor([id_ for part in parts for id_ in part]),
        sizes.view(-1, 2).sum(1),
    )
    is_answer = (torch.arange(len(parts)) % 2 == 1).repeat_interleave(sizes)
    batch = causal_batch(tokens, lengths, lengths, is_answer).to(model.device)
    states, rows = model.network.scored_states(batch, model.kernels), chunk_rows(model.device)
    losses, misses = [], []
    for hidden, targets in zip(states.split(rows), batch.targets.split(rows), strict=True):
        logits = model.network.logits(hidden, model.kernels)
        losses.append(F.cross_entropy(logits, targets, reduction="none"))
        misses.append(logits.argmax(dim=1) != targets)
    counts = sizes[1::2].tolist()
    by_answer = (torch.cat(each).cpu().split(counts) for each in (losses, misses))
    return {
        index: (-float(loss.double().sum()), not missed.any())
        for index, loss, missed in zip(pack, *by_answer, strict=True)
    }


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
