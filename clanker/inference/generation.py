"""Requests become sequences with masked places, which an objective's decoders fill in."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.inference.options import DEFAULT_TEMPERATURE, DEFAULT_TOP_P, SamplingOptions
from clanker.inference.request import Lengths, Request, length_of
from clanker.model import (
    Answer,
    Decoder,
    Decoding,
    Objective,
    OpenGap,
    Runner,
    Sampling,
    Task,
    choose_lengths,
    open_least_likely,
)
from clanker.recipe.objectives import Kind
from clanker.serialization.hashes import derive_seed

_PROMPT_TAIL = 8  # tokens that are decoded with the new ones, whose spelling may depend on them
_HOLE = "░"
NO_GAPS = (
    "This model cannot fill gaps: its context is causal, so it never sees the text after one. "
    "Only a bidirectional model can, such as the default recipe's."
)


class Generation(Task):
    """One request under way. It is finished when it has no `query` left."""

    def __init__(
        self, request: Request, state: Decoding, decoder: Decoder, tokenizer: Tokenizer
    ) -> None:
        self.request, self._state, self._tokenizer = request, state, tokenizer
        self._start = self._settled()
        super().__init__(decoder, min(request.length, state.context))

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        if self.query is not None:
            return None
        chose_its_end = len(self._state.tokens) < self.request.length or self.request.doubt
        return "stop" if self._state.has_stopped or chose_its_end else "length"

    @property
    def state(self) -> Decoding:
        return self._state

    @property
    def is_laid_out(self) -> bool:
        """Whether its gaps have been chosen, so that no token changes its place any more."""
        has_doubt = self.request.doubt and self.query and not self._state.is_new.any()
        return not (self._state.open_gaps or has_doubt)

    @property
    def ids(self) -> list[int]:
        """The whole sequence, given parts included."""
        return self._state.tokens.tolist()

    @property
    def whole_text(self) -> str:
        """The given text and the new."""
        return self._tokenizer.decode(self.ids[self.request.hidden :])

    @property
    def stopped_by(self) -> int | None:
        return self._state.stopped_by

    @property
    def new_tokens(self) -> int:
        return int(self._state.is_new.sum())

    @property
    def text(self) -> str:
        """The new text that is settled. It only ever grows."""
        text = self._new_text(self._settled())
        if self.query is None:
            return text[: self._stop_in(text)]
        # Its end may be half a character, or the start of a stop text.
        text, stops = text.rstrip("\ufffd"), self.request.stop_texts
        starts = range(max(len(text) - max(map(len, stops), default=0), 0), len(text))
        unsure = (at for at in starts if any(stop.startswith(text[at:]) for stop in stops))
        return text[: next(unsure, None)]

    def draft(self, *, new_only: bool = False) -> str:
        """The text so far, with its holes shown up to the last token that is filled in."""
        start = self._start if new_only else self.request.hidden
        pairs = zip(self._state.masked[start:].tolist(), self.ids[start:], strict=True)
        return "".join(
            _HOLE * len(list(run)) if masked else self._tokenizer.decode([id_ for _, id_ in run])
            for masked, run in itertools.groupby(pairs, lambda pair: pair[0])
        ).rstrip(_HOLE if new_only else "")

    def advance(self, answer: Answer) -> None:
        before = self._settled()
        super().advance(answer)
        if self.request.stop_texts and self.is_laid_out:
            for end in range(before + 1, self._settled() + 1):
                if self._stop_in(self._new_text(end)) is not None:
                    self._state.stop_at(end)
                    self._state.stopped_by = None
                    self.close()
                    break

    def _settled(self) -> int:
        if (place := self._state.first_open()) is not None:
            return place
        suffix = 0 if self._state.has_stopped else self.request.suffix_tokens
        return len(self._state.tokens) - suffix

    def _new_text(self, end: int) -> str:
        decode, tokens = self._tokenizer.decode, self._state.tokens
        first = max(self._start - _PROMPT_TAIL, 0)
        text = decode(tokens[first:end])[len(decode(tokens[first : self._start])) :]
        return text.removeprefix(self.request.healing.text) if self.request.healing else text

    def _stop_in(self, text: str) -> int | None:
        return min(
            (text.find(stop) for stop in self.request.stop_texts if stop in text), default=None
        )


@dataclass(frozen=True)
class Generator:
    runner: Runner
    kind: Kind
    objective: Objective
    tokenizer: Tokenizer
    context: int

    def run(
        self,
        requests: Sequence[Request],
        options: SamplingOptions,
        watch: Callable[[Sequence[Generation]], None] | None = None,
    ) -> list[Generation]:
        """Finish them all. One that ends makes room for the next. `watch` sees those under way."""
        generations = [self.begin(request, options) for request in requests]
        self.runner.run(generations, watch)
        return generations

    def begin(self, request: Request, options: SamplingOptions) -> Generation:
        if not request.stop_ids and not self.kind.fills_gaps:
            raise UsageError(NO_GAPS)
        state = initial_state(request, options, self.tokenizer, self.context)
        sampling = replace(self.sampling(options), min_p=request.min_p)
        return Generation(request, state, self._decoder(request, state, sampling), self.tokenizer)

    def _decoder(self, request: Request, state: Decoding, sampling: Sampling) -> Decoder:
        mask_id = self.tokenizer.mask_id
        if doubt := request.doubt:
            yield from open_least_likely(state, doubt.words, doubt.count, mask_id)
        yield from choose_lengths(state, mask_id, self.tokenizer.eot_id)
        yield from self.objective.decoder(state, sampling)

    def sampling(self, options: SamplingOptions) -> Sampling:
        return sampling_for(self.kind, self.runner.device, options)


def initial_state(
    request: Request, options: SamplingOptions, tokenizer: Tokenizer, context: int
) -> Decoding:
    tokens: list[int] = []
    masked: list[bool] = []
    open_gaps = []
    for part in request.parts:
        if isinstance(part, Lengths):
            open_gaps.append(OpenGap(len(tokens), part.shortest, part.longest))
        tokens += [tokenizer.mask_id] * length_of(part) if isinstance(part, int | Lengths) else part
        masked += [isinstance(part, int | Lengths)] * length_of(part)
    return Decoding(
        np.array(tokens, np.int64),
        np.array(masked, bool),
        torch.Generator().manual_seed(derive_seed("sample", options.seed or 0, request.number)),
        context,
        frozenset(tokenizer.control_ids - request.stop_ids - request.allowed_ids),
        request.stop_ids,
        (masked.index(True), request.healing.ruled_out) if request.healing else None,
        request.make_shaper() if request.make_shaper else None,
        open_gaps,
    )


def sampling_for(kind: Kind, device: torch.device, options: SamplingOptions) -> Sampling:
    on_cpu, on_gpu = kind.default_strategies
    strategy = options.strategy or (on_cpu if device.type == "cpu" else on_gpu)
    if strategy not in kind.strategies:
        raise UsageError(
            f"This model has no strategy {strategy!r}. Its own are "
            f"{', '.join(kind.strategies)}. A model of the recipe blocks or convert "
            "has every strategy."
        )
    return Sampling(
        strategy=strategy,
        block_len=options.block_len,
        steps=options.steps,
        threshold=options.threshold,
        temperature=DEFAULT_TEMPERATURE if options.temperature is None else options.temperature,
        top_k=options.top_k,
        top_p=DEFAULT_TOP_P if options.top_p is None else options.top_p,
        cache=not options.no_cache,
    )
