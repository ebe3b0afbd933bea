"""Requests become sequences with masked places, which an objective's decoders fill in."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.inference.options import DEFAULT_TEMPERATURE, DEFAULT_TOP_P, SamplingOptions
from clanker.model import Answer, Decoder, Decoding, Objective, Runner, Sampling, Task
from clanker.recipe.objectives import Kind
from clanker.serialization.hashes import derive_seed

_PROMPT_TAIL = 8  # tokens that are decoded with the new ones, whose spelling may depend on them
_HOLE = "░"


@dataclass(frozen=True)
class Healing:
    """Token healing: a prompt's trailing spaces are left to the first new token."""

    text: str
    ruled_out: frozenset[int]  # the ids that do not begin with them


@dataclass(frozen=True)
class Request:
    parts: Sequence[Sequence[int] | int]  # given ids, or the length of a gap
    stop_ids: frozenset[int] = frozenset()  # none, for a text whose gaps are filled
    stop_texts: tuple[str, ...] = ()
    number: int = 0  # among the samples of one prompt; each has its own draws
    healing: Healing | None = None
    hidden: int = 0  # tokens before the user's own text: 1 for a start token that we added

    @property
    def length(self) -> int:
        return sum(part if isinstance(part, int) else len(part) for part in self.parts)

    @property
    def given_tokens(self) -> int:
        return sum(len(part) for part in self.parts if not isinstance(part, int))


class Generation(Task):
    """One request under way. It is finished when it has no `query` left."""

    def __init__(
        self, request: Request, state: Decoding, decoder: Decoder, tokenizer: Tokenizer
    ) -> None:
        super().__init__(decoder, min(request.length, state.context))
        self.request, self._state, self._tokenizer = request, state, tokenizer
        self._start = self._settled()

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        if self.query is not None:
            return None
        return "stop" if self._state.has_stopped else "length"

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
        return len(self._state.tokens) - self.request.given_tokens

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
        if self.request.stop_texts:
            for end in range(before + 1, self._settled() + 1):
                if self._stop_in(self._new_text(end)) is not None:
                    self._state.stop_at(end)
                    self._state.stopped_by = None
                    self.close()
                    break

    def _settled(self) -> int:
        place = self._state.first_open()
        return len(self._state.tokens) if place is None else place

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
            raise UsageError(
                "This model cannot fill gaps: its context is causal, so it never sees the text "
                "after one. Only a bidirectional model can, such as the default recipe's."
            )
        state = initial_state(request, options, self.tokenizer, self.context)
        decoder = self.objective.decoder(state, self.sampling(options))
        return Generation(request, state, decoder, self.tokenizer)

    def sampling(self, options: SamplingOptions) -> Sampling:
        return sampling_for(self.kind, self.runner.device, options)


def initial_state(
    request: Request, options: SamplingOptions, tokenizer: Tokenizer, context: int
) -> Decoding:
    tokens: list[int] = []
    masked: list[bool] = []
    for part in request.parts:
        ids = [tokenizer.mask_id] * part if isinstance(part, int) else part
        tokens += ids
        masked += [isinstance(part, int)] * len(ids)
    return Decoding(
        np.array(tokens, np.int64),
        np.array(masked, bool),
        torch.Generator().manual_seed(derive_seed("sample", options.seed or 0, request.number)),
        context,
        frozenset(tokenizer.control_ids - request.stop_ids),
        request.stop_ids,
        (masked.index(True), request.healing.ruled_out) if request.healing else None,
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
