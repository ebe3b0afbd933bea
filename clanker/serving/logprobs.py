"""A reply's log-probabilities, from one left-to-right pass over the finished text."""

import itertools

import torch

from clanker.inference.generation import Generation
from clanker.inference.loaded_model import LoadedModel
from clanker.serialization.tables import Table

_CHUNK_ROWS = 512

Scored = tuple[float, list[tuple[int, float]]]  # a token's value, and the likeliest ids with theirs


def logprobs_of(model: LoadedModel, generation: Generation, *, top: int, echo: bool) -> Table:
    """For a completion. A token that ended the text comes last."""
    ids = generation.ids
    if generation.stopped_by is not None:
        ids.append(generation.stopped_by)
    hidden, given = generation.request.hidden, generation.request.given_tokens
    first, decode = hidden if echo else given, model.tokenizer.decode
    scores = _scores(model, ids, first, top)
    chosen: list[float | None] = [value for value, _ in scores]
    # Likeliest last, so that it wins where two tokens are spelled alike.
    likeliest: list[dict[str, float] | None] = [
        {decode([id_]): value for id_, value in reversed(others)} for _, others in scores
    ]
    if echo and given > hidden:  # as OpenAI's, a prompt's first token has none
        chosen[0] = likeliest[0] = None
    tokens = [decode([id_]) for id_ in ids[first:]]
    offsets = itertools.accumulate(map(len, tokens), initial=len(decode(ids[hidden:first])))
    return {
        "tokens": tokens,
        "token_logprobs": chosen,
        "top_logprobs": likeliest,
        "text_offset": list(offsets)[:-1],
    }


def chat_logprobs_of(model: LoadedModel, generation: Generation, *, top: int) -> Table:
    """For every token of an answer, those of its reasoning and its calls too."""

    def entry(id_: int, value: float) -> Table:
        token = model.spellings[id_]
        is_whole = "\ufffd" not in token
        return {
            "token": token,
            "logprob": value,
            "bytes": list(token.encode()) if is_whole else None,
        }

    ids, first = generation.ids, generation.request.given_tokens
    pairs = zip(ids[first:], _scores(model, ids, first, top), strict=True)
    return {
        "content": [
            entry(id_, value) | {"top_logprobs": [entry(*other) for other in others]}
            for id_, (value, others) in pairs
        ]
    }


@torch.no_grad()
def _scores(model: LoadedModel, ids: list[int], first: int, top: int) -> list[Scored]:
    """The model's own, whatever the temperature, the penalties and the grammar."""
    if first >= len(ids):
        return []
    network, scores = model.network, list[Scored]()
    batch = model.objective.probe(torch.tensor(ids), first, len(ids)).to(network.head.device)
    states = network.scored_states(batch, model.kernels)
    chunks = zip(states.split(_CHUNK_ROWS), batch.targets.split(_CHUNK_ROWS), strict=True)
    for rows, targets in chunks:
        table = network.logits(rows, model.kernels).log_softmax(dim=1).clamp(min=-9999)
        chosen = table.gather(1, targets[:, None])[:, 0].tolist()
        values, indices = (x.tolist() for x in table.topk(top))
        likeliest = (list(zip(*row, strict=True)) for row in zip(indices, values, strict=True))
        scores += zip(chosen, likeliest, strict=True)
    return scores
