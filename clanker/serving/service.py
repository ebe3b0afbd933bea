"""From a client's request to the choices that are decoded for it."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from clanker.errors import UsageError
from clanker.inference.generation import Request
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.options import DEFAULT_ANSWER_TOKENS, SamplingOptions
from clanker.serving.logprobs import logprobs_of
from clanker.serving.options import MAX_CHOICES, CapacityOptions
from clanker.serving.protocol import ApiError, Body, ChatBody, CompletionBody, unsupported
from clanker.serving.replies import ChatReply, CompletionReply
from clanker.serving.scheduler import Choice, Scheduler

_SAMPLING_FIELDS = {"strategy", "temperature", "top_p", "top_k", "seed"}
_COMPLETION_TOKENS = 16  # OpenAI's default


class Service:
    def __init__(
        self, model: LoadedModel, defaults: SamplingOptions, capacity: CapacityOptions
    ) -> None:
        """`defaults` hold for whatever a request leaves out."""
        files = model.files
        self.name = files.provenance.name if files.provenance else files.name
        self._model, self._defaults = model, model.chat_defaults(defaults)
        self._generator = model.generator(context=capacity.context)
        self.context = self._generator.context
        self._generator.sampling(defaults)  # a strategy that it lacks is refused at the start
        self.scheduler = Scheduler(self._generator, capacity.max_batch, capacity.max_queue)

    def chat(self, content: bytes, notify: Callable[[], None]) -> tuple[Body, CompletionReply]:
        body = ChatBody.parse(content)
        try:
            ids = self._model.chat_ids(body.messages)
        except UsageError as error:
            raise ApiError(400, str(error), "messages") from None
        request = self._request(ids, body, DEFAULT_ANSWER_TOKENS, "messages")
        choices = self._choices([request], body, notify)
        return body, ChatReply(self.name, choices, [""] * len(choices))

    def complete(self, content: bytes, notify: Callable[[], None]) -> tuple[Body, CompletionReply]:
        body, model = CompletionBody.parse(content), self._model
        if len(body.prompts) * (body.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"A request may ask for {MAX_CHOICES} choices at most.", "prompt")
        if body.logprobs is not None and not model.kind.has_causal_mode:
            raise unsupported("logprobs", "This model's bidirectional attention gives no logprobs.")
        if body.logprobs is not None and body.stream:
            raise unsupported("logprobs", "Log-probabilities cannot be streamed.")
        try:
            prompts = [p if isinstance(p, str) else model.checked_ids(p) for p in body.prompts]
        except UsageError as error:
            raise ApiError(400, str(error), "prompt") from None
        texts = [p if isinstance(p, str) else model.tokenizer.decode(p) for p in prompts]
        requests = [self._request(each, body, _COMPLETION_TOKENS, "prompt") for each in prompts]
        choices = self._choices(requests, body, notify)
        if body.logprobs is not None:
            for choice in choices:
                choice.score = partial(logprobs_of, model, top=body.logprobs, echo=bool(body.echo))
        echoes = [text if body.echo else "" for text in texts for _ in range(body.n or 1)]
        return body, CompletionReply(self.name, choices, echoes)

    def _request(self, prompt: str | list[int], body: Body, default: int, param: str) -> Request:
        # The tokens that are scored are the prompt's own, unhealed.
        heal = not isinstance(body, CompletionBody) or body.logprobs is None
        request = self._model.continuation(prompt, 1, stop=body.stop_texts, heal=heal)
        if request.given_tokens > self.context:
            count = request.given_tokens
            message = f"The prompt has {count:,} tokens, and the limit is {self.context:,}."
            raise ApiError(400, message, param, "context_length_exceeded")
        new_tokens = body.new_tokens(default)
        healing = request.healing if new_tokens else None
        return replace(request, parts=(request.parts[0], new_tokens), healing=healing)

    def _choices(
        self, requests: list[Request], body: Body, notify: Callable[[], None]
    ) -> list[Choice]:
        asked = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        options = replace(self._defaults, **asked)
        if options.seed is None:
            options = replace(options, seed=secrets.randbits(63))
        if options.top_p == 0:
            options = replace(options, top_p=1.0, top_k=1)
        try:
            self._generator.sampling(options)
        except UsageError as error:
            raise ApiError(400, str(error), "strategy") from None
        return [
            Choice(replace(request, number=number), options, notify)
            for request in requests
            for number in range(body.n or 1)
        ]
