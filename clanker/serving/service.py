"""From a client's request to the choices that are decoded for it."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from clanker.data.messages import END_THINK, THINK, Tool, checked_tools
from clanker.errors import UsageError
from clanker.inference import filling
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.options import DEFAULT_ANSWER_TOKENS, SamplingOptions
from clanker.inference.request import Lengths, Request
from clanker.serialization.tables import Table
from clanker.serving.answers import AnswerReader
from clanker.serving.denoising import Trace
from clanker.serving.errors import ApiError, blaming, unsupported
from clanker.serving.grammar import Grammars, Matcher, schema_in
from clanker.serving.logprobs import chat_logprobs_of, logprobs_of
from clanker.serving.options import MAX_GAPS, MAX_NEW_TOKENS, CapacityOptions
from clanker.serving.protocol import Body, ChatBody, CompletionBody
from clanker.serving.replies import ChatReply, CompletionReply, Reply
from clanker.serving.scheduler import Choice, Scheduler
from clanker.serving.shaping import Penalties, RequestShaper
from clanker.serving.tool_calls import CallForm, demanded_tools

_SAMPLING_FIELDS = {"strategy", "temperature", "top_p", "top_k", "seed"}
_SAMPLING_FIELDS |= {"steps", "block_len", "threshold"}
_COMPLETION_TOKENS = 16  # OpenAI's default
_UNRENDERED_FACTOR = 4  # a template may leave most of a conversation out, such as old reasoning
_PROMPT_TAIL = 16  # tokens, in which a prompt may have opened the reasoning

Notify = Callable[[], None]
MakeMatcher = Callable[[], Matcher]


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
        self._grammars = Grammars(model)
        model.tokenizer.encode_with_markers("")  # which copies the tokenizer, and stalls no request
        self.scheduler = Scheduler(self._generator, capacity.max_batch, capacity.max_queue)

    def abilities(self) -> Table:
        """What the page needs to know."""
        kind, sampling = self._model.kind, asdict(self._generator.sampling(self._defaults))
        modes = {"chat": self._model.chat_format, "complete": True, "fill": kind.fills_gaps}
        return {
            "modes": [mode for mode, has in modes.items() if has],
            "strategies": list(kind.strategies if kind.denoises else kind.strategies[:1]),
            "defaults": {name: sampling[name] for name in sorted(_SAMPLING_FIELDS - {"seed"})},
        }

    def chat(self, content: bytes, notify: Notify) -> tuple[Body, Reply]:
        body, model = ChatBody.parse(content), self._model
        self._check_length(body.text, "messages", _UNRENDERED_FACTOR * (self.context + 1024))
        with blaming("tools"):
            tools = checked_tools(body.tools) if body.tool_choice != "none" else ()
            form = self._call_form if tools else None
        with blaming("tool_choice"):
            demanded = demanded_tools(body.tool_choice, tools)
        with blaming("chat_template_kwargs"):
            arguments = model.checked_arguments(body.chat_template_kwargs)
        with blaming("messages"):
            ids = model.chat_ids(body.messages, tools, arguments)
        request = self._continuation(ids, body, DEFAULT_ANSWER_TOKENS, "messages")
        request = replace(request, allowed_ids=self._reasoning_ids)
        if form is not None:
            request = replace(
                request,
                stop_ids=request.stop_ids | {form.end_id},
                allowed_ids=request.allowed_ids | form.marker_ids,
            )
        is_thinking = model.tokenizer.decode(ids[-_PROMPT_TAIL:]).rstrip().endswith(THINK)
        matcher = self._matcher(body, request, demanded, tools, is_thinking)
        choices = self._choices([request], body, notify, matcher)
        if body.logprobs or body.top_logprobs:
            self._check_has_logprobs()
            for choice in choices:
                choice.score = partial(chat_logprobs_of, model, top=body.top_logprobs or 0)
        names = frozenset(tool["function"]["name"] for tool in tools)
        most_calls = 1 if body.parallel_tool_calls is False else None
        reader = AnswerReader(is_thinking, form, names, most_calls)
        return body, ChatReply(self.name, choices, reader)

    def complete(self, content: bytes, notify: Notify) -> tuple[Body, Reply]:
        body, model = CompletionBody.parse(content), self._model
        if body.logprobs is not None:
            self._check_has_logprobs()
        prompts = body.prompts
        for prompt in prompts:
            self._check_length(prompt, "prompt", self.context)
        requests = [self._completion(prompt, body) for prompt in prompts]
        choices = self._choices(requests, body, notify, self._matcher(body, requests[0]))
        if body.logprobs is not None:
            for choice in choices:
                choice.score = partial(logprobs_of, model, top=body.logprobs, echo=bool(body.echo))
        echoes = [""] * len(choices)
        if body.echo:
            texts = [p if isinstance(p, str) else model.tokenizer.decode(p) for p in prompts]
            echoes = [text for text in texts for _ in range(body.n or 1)]
        return body, CompletionReply(self.name, choices, echoes)

    def _completion(self, prompt: Any, body: CompletionBody) -> Request:
        model = self._model
        if not isinstance(prompt, str):
            with blaming("prompt"):
                prompt = model.checked_ids(prompt)
        has_gaps = model.kind.fills_gaps and isinstance(prompt, str) and filling.GAP.search(prompt)
        if body.rewrite is not None or has_gaps:
            return self._filling(prompt, body)
        request = self._continuation(prompt, body, _COMPLETION_TOKENS, "prompt")
        if not body.suffix:
            return request
        self._check_length(body.suffix, "suffix", self.context)
        with blaming("suffix"):
            request = filling.between(
                model, request, model.tokenizer.encode_with_markers(body.suffix)
            )
        self._check_length(range(request.given_tokens), "suffix", self.context)
        return request

    def _filling(self, text: Any, body: CompletionBody) -> Request:
        """Its reply is the whole text."""
        model, rewrite = self._model, body.rewrite
        param = "prompt" if rewrite is None else "rewrite"
        for name in ("suffix", "echo", "stop"):
            if getattr(body, name):
                raise unsupported(name, "A text with gaps or words to rewrite comes back whole.")
        with blaming(param):
            if not isinstance(text, str):
                raise UsageError("Only a text can be rewritten, and not token ids.")
            if rewrite is None:
                request = filling.filled(model, text)
            elif isinstance(rewrite, int):
                request = filling.doubted(model, text, rewrite)
            else:
                words = (each if isinstance(each, str) else (each[0], each[1]) for each in rewrite)
                request = filling.rewritten(model, text, words)
            gaps = sum(isinstance(part, int | Lengths) for part in request.parts)
            if gaps > MAX_GAPS or request.length - request.given_tokens > MAX_NEW_TOKENS:
                raise UsageError(
                    f"A text may have {MAX_GAPS} gaps, of {MAX_NEW_TOKENS:,} tokens together."
                )
        self._check_length(range(request.given_tokens), "prompt", self.context)
        return request

    def _continuation(self, prompt: Any, body: Body, default: int, param: str) -> Request:
        # The tokens that are scored are the prompt's own, and a grammar begins after all of them.
        is_scored = isinstance(body, CompletionBody) and body.logprobs is not None
        with blaming("response_format"):
            heal = not is_scored and schema_in(body.response_format) is None
        request = self._model.continuation(prompt, 1, stop=body.stop_texts, heal=heal, markers=True)
        self._check_length(range(request.given_tokens), param, self.context)
        new_tokens = body.new_tokens(default)
        healing = request.healing if new_tokens else None
        return replace(request, parts=(request.parts[0], new_tokens), healing=healing)

    def _check_length(self, prompt: str | Sequence[Any], param: str, most: int) -> None:
        """Of a text this is a quick test, which lets one pass that is a little too long."""
        is_text = isinstance(prompt, str)
        if (
            self._model.tokenizer.exceeds(prompt, most)
            if isinstance(prompt, str)
            else len(prompt) > most
        ):
            count = f"more than {most:,}" if is_text else f"{len(prompt):,}"
            message = f"The prompt has {count} tokens, and the limit is {self.context:,}."
            raise ApiError(400, message, param, "context_length_exceeded")

    def _check_has_logprobs(self) -> None:
        if not self._model.kind.has_causal_mode:
            raise unsupported("logprobs", "This model's bidirectional attention gives no logprobs.")

    @cached_property
    def _call_form(self) -> CallForm:
        return CallForm.of(self._model)

    @cached_property
    def _reasoning_ids(self) -> frozenset[int]:
        added = self._model.tokenizer.added_tokens.items()
        return frozenset(id_ for id_, token in added if token.content in (THINK, END_THINK))

    def _matcher(
        self,
        body: Body,
        request: Request,
        demanded: Sequence[Tool] = (),
        offered: Sequence[Tool] = (),
        is_thinking: bool = False,
    ) -> MakeMatcher | None:
        """A call that is demanded outranks a schema. One that is only offered may stand for it."""
        param = "tool_choice" if demanded else "response_format"
        with blaming(param):
            schema = None if demanded else schema_in(body.response_format)
            if schema is None and not demanded:
                return None
            if not self._model.kind.has_causal_mode:
                raise unsupported(param, "A grammar needs a model that writes left to right.")
            if body.strategy not in (None, "causal", "speculative") and self._model.kind.denoises:
                raise unsupported(param, "A grammar needs the strategy causal or speculative.")
            tools = demanded or offered
            form = self._call_form if tools else None
            return self._grammars.compile(schema, tools, form, request, is_thinking)

    def _choices(
        self, requests: list[Request], body: Body, notify: Notify, matcher: MakeMatcher | None
    ) -> list[Choice]:
        tokenizer, options = self._model.tokenizer, self._options(body, matcher is not None)
        penalties, choices = Penalties.of(body, tokenizer.vocab_size), []

        def shaper_for(request: Request) -> RequestShaper:
            parts = (part for part in request.parts if not isinstance(part, int | Lengths))
            given = [id_ for part in parts for id_ in part]
            return RequestShaper(
                penalties, given, tokenizer.vocab_size, matcher() if matcher else None
            )

        for request in requests:
            make_shaper = partial(shaper_for, request) if penalties or matcher else None
            shaped = replace(request, make_shaper=make_shaper, min_p=body.min_p or 0)
            for number in range(body.n or 1):
                choice = Choice(replace(shaped, number=number), options, notify)
                if body.streams("include_denoising"):
                    choice.trace = Trace(tokenizer, with_given=not request.stop_ids)
                choices.append(choice)
        return choices

    def _options(self, body: Body, has_grammar: bool) -> SamplingOptions:
        asked = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        options = replace(self._defaults, **asked)
        if has_grammar and options.strategy not in ("causal", "speculative"):
            options = replace(options, strategy=None)
        if options.seed is None:
            options = replace(options, seed=secrets.randbits(63))
        if (options.top_k or 0) < 1:
            options = replace(options, top_k=None)
        if options.top_p == 0:
            options = replace(options, top_p=1.0, top_k=1)
        with blaming("strategy"):
            self._generator.sampling(options)
        return options
