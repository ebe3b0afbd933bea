"""What a client may ask for, in OpenAI's terms, and the form in which it is refused."""

import difflib
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from clanker.serialization.tables import Table
from clanker.serving.options import MAX_CHOICES, MAX_NEW_TOKENS

# Unsupported parameters, with the values at which they have no effect and so are accepted.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "store": (False,),
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # which change no answer

NewTokens = Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)]
StopText = Annotated[str, Field(min_length=1, max_length=256)]


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body: Table = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    include_usage: bool | None = None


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
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    strategy: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0]) if error["loc"] else None
            raise ApiError(400, f"{name or 'The body'}: {error['msg']}.", name) from None
        for name, value in (body.model_extra or {}).items():
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ()):
                close = difflib.get_close_matches(name[:80], cls.model_fields, 1, cutoff=0.8)
                raise unsupported(name[:80], f"Did you mean {close[0]}?" if close else "")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            message = "max_tokens and max_completion_tokens differ. Give one of them."
            raise ApiError(400, message, "max_tokens")
        return body

    def new_tokens(self, default: int) -> int:
        limits = (self.max_tokens, self.max_completion_tokens, default)
        return next(limit for limit in limits if limit is not None)

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class ChatBody(Body):
    messages: list[Any]


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, or a list of ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)


def unsupported(name: str, reason: str) -> ApiError:
    message = f"The parameter {name} is not supported. {reason}".rstrip()
    return ApiError(400, message, name, "unsupported_parameter")
