"""A completion's log-probabilities, from one left-to-right pass over the finished text."""

import itertools

import torch

from clanker.inference.generation import Generation
from clanker.inference.loaded_model import LoadedModel
from clanker.serialization.tables import Table

_CHUNK_ROWS = 512


@torch.no_grad()
def logprobs_of(model: LoadedModel, generation: Generation, *, top: int, echo: bool) -> Table:
    """The model's own, whatever the temperature. A token that ended the text comes last."""
    ids = generation.ids
    if generation.stopped_by is not None:
        ids.append(generation.stopped_by)
    hidden, given = generation.request.hidden, generation.request.given_tokens
    first = hidden if echo else given
    decode, network = model.tokenizer.decode, model.network
    chosen: list[float | None] = []
    likeliest: list[dict[str, float] | None] = []
    if first < len(ids):
        batch = model.objective.probe(torch.tensor(ids), first, len(ids)).to(network.head.device)
        states = network.scored_states(batch, model.kernels)
        for rows, targets in zip(
            states.split(_CHUNK_ROWS), batch.targets.split(_CHUNK_ROWS), strict=True
        ):
            table = network.logits(rows, model.kernels).log_softmax(dim=1).clamp(min=-9999)
            chosen += table.gather(1, targets[:, None])[:, 0].tolist()
            values, indices = (x.tolist() for x in table.topk(top))
            # Likeliest last, so that it wins where two tokens are spelled alike.
            likeliest += [
                {decode([id_]): value for id_, value in reversed(list(zip(*row, strict=True)))}
                for row in zip(indices, values, strict=True)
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
