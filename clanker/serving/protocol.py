"""What a client may ask for, in OpenAI's terms.

A body's size is checked before its types, since reporting a fault in each of a million items would
take minutes.
"""

import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from clanker.serving.errors import ApiError, unsupported
from clanker.serving.options import (
    MAX_BLOCK_LEN,
    MAX_CHOICES,
    MAX_ITEMS,
    MAX_NEW_TOKENS,
    MAX_PARAMETERS,
    MAX_VALUES,
)

# Unsupported parameters, with the values at which they have no effect and so are accepted.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "ignore_eos": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # which change no answer
_STREAM_OPTIONS = {"include_usage", "include_obfuscation", "include_denoising"}

Count = Annotated[int, Field(ge=1, lt=2**31)]
NewTokens = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
StopText = Annotated[str, Field(min_length=1, max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Span = Annotated[list[int], Field(min_length=2, max_length=2)]


class Body(BaseModel):
    """What both kinds of request have. A null is the same as leaving a parameter out."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str | None = None  # there is one model, and it answers to any name
    max_tokens: NewTokens | None = None
    max_completion_tokens: NewTokens | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # 0 and -1 keep every token
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: dict[str, Any] | None = None
    strategy: Annotated[str, Field(max_length=80)] | None = None
    steps: Count | None = None
    block_len: Annotated[int, Field(ge=1, le=MAX_BLOCK_LEN)] | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate(_small_object(content))
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
            name = str(error["loc"][0]) if error["loc"] else None
            raise ApiError(400, f"{name or 'The body'}: {error['msg']}.", name) from None
        for name, value in (body.model_extra or {}).items():
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ()):
                close = difflib.get_close_matches(name[:80], cls.model_fields, 1, cutoff=0.8)
                raise unsupported(name[:80], f"Did you mean {close[0]}?" if close else "")
        if unknown := set(body.stream_options or ()) - _STREAM_OPTIONS:
            raise unsupported("stream_options", f"It has no {min(unknown)[:80]}.")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            message = "max_tokens and max_completion_tokens differ. Give one of them."
            raise ApiError(400, message, "max_tokens")
        return body

    def new_tokens(self, default: int) -> int:
        """More than the limit is cut to it, since clients ask for a great many by default."""
        limits = (self.max_tokens, self.max_completion_tokens, default)
        return min(next(limit for limit in limits if limit is not None), MAX_NEW_TOKENS)

    def streams(self, option: str) -> bool:
        return bool(self.stream and self.stream_options and self.stream_options.get(option))

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class ChatBody(Body):
    messages: list[Any]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    @property
    def text(self) -> str:
        """All that its chat template is given to write."""
        given = [self.messages, self.tools, self.chat_template_kwargs]
        return " ".join(value for value in values_in(given) if isinstance(value, str))


class CompletionBody(Body):
    prompt: Any
    suffix: str | None = None
    rewrite: Annotated[int, Field(ge=1, le=64)] | list[str | Span] | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, or a list that is still to be checked for ids."""
        prompt = self.prompt
        is_one = not isinstance(prompt, list) or not prompt or type(prompt[0]) is int
        prompts = [prompt] if is_one else prompt
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"A request may ask for {MAX_CHOICES} choices at most.", "prompt")
        if {type(each) for each in prompts} not in ({str}, {list}):
            raise ApiError(400, "prompt: Give a text or token ids, or a list of either.", "prompt")
        return prompts


def values_in(value: Any) -> Iterator[Any]:
    """The value, and every key and value within it."""
    yield value
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item)


def _small_object(content: bytes) -> dict[str, Any]:
    try:
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body: Invalid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body: Input should be an object.")
    if len(body) > MAX_PARAMETERS:
        raise ApiError(400, f"The body has more than {MAX_PARAMETERS} parameters.")
    room = MAX_VALUES
    for name, value in body.items():
        if name == "prompt":  # whose own limits are the choices and the context
            continue
        if isinstance(value, dict | list) and len(value) > MAX_ITEMS:
            raise ApiError(400, f"{name[:80]} has more than {MAX_ITEMS:,} items.", name[:80])
        for _ in values_in(value):
            if (room := room - 1) < 0:
                raise ApiError(400, f"The body has more than {MAX_VALUES:,} values.", name[:80])
    return body
