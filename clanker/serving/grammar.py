"""Answers that must fit a JSON schema or be a tool call, by llguidance's token masks."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from clanker.data.messages import END_THINK, Tool
from clanker.errors import UsageError, summary_of
from clanker.inference.request import Request
from clanker.inference.text_model import TextModel
from clanker.serving.tool_calls import CallForm

# White space is bounded, since a weak model would otherwise write it without end.
_JSON_SETTINGS = {"whitespace_pattern": r"[ \n\t]{1,20}", "coerce_one_of": True}
_SCHEMA_KEYS = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_TABLES_OF_SCHEMAS = ("properties", "$defs", "definitions")
_LIMITS = LLParserLimits(max_grammar_size=50_000, verbose_errors=False)
_MOST_SCHEMA_CHARACTERS = 100_000
_TAG_TOKENS = len(END_THINK)  # at most


def schema_in(response_format: dict[str, Any] | None) -> Any:
    """None for plain text."""
    kind = (response_format or {"type": "text"}).get("type")
    if response_format is None or kind == "text":
        return None
    if kind == "json_object":
        return response_format.get("schema") or {"type": "object"}
    if kind != "json_schema":
        raise UsageError("The type of response_format must be text, json_object or json_schema.")
    named = response_format.get("json_schema")
    if not isinstance(named, dict) or not isinstance(named.get("schema"), dict):
        raise UsageError("response_format needs its schema in json_schema.schema.")
    return named["schema"]


class Matcher:
    """Follows one sequence, and the guesses that speculation tries after it."""

    def __init__(
        self,
        matcher: LLMatcher,
        is_stop: NDArray[np.bool_],
        is_usable: NDArray[np.bool_],
        thinking_in: Callable[[Sequence[int]], str] | None,
    ) -> None:
        """With `thinking_in`, which decodes ids, the grammar begins where the reasoning ends."""
        self._matcher, self._is_stop, self._is_usable = matcher, is_stop, is_usable
        self._decode = thinking_in
        self._seen: list[int] = []  # those that were free to choose, and then the consumed ones
        self._start: int | None = None if thinking_in else 0
        self._is_stuck = False

    @property
    def error(self) -> str | None:
        """Why the text had to end before it fitted."""
        if self._matcher.is_error():
            return self._matcher.get_error().splitlines()[0]
        return "no token can continue it" if self._is_stuck else None

    def allowed_after(self, written: Sequence[int]) -> NDArray[np.bool_]:
        """After an error, or a guess that the grammar rules out, only the end is allowed."""
        pairs = zip(self._seen, written, strict=False)
        shared = next((at for at, (a, b) in enumerate(pairs) if a != b), None)
        self._go_back(min(len(self._seen), len(written)) if shared is None else shared)
        for token in written[len(self._seen) :]:
            if not self._take(token):
                return self._is_stop
        if self._start is None:
            return ~self._is_stop
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._is_stuck = not (allowed & self._is_usable).any()
        return self._is_stop if self.error else allowed

    def _go_back(self, count: int) -> None:
        if self._start is not None and len(self._seen) > count:
            self._matcher.rollback(len(self._seen) - max(count, self._start))
            if count < self._start:
                self._start = None
        del self._seen[count:]

    def _take(self, token: int) -> bool:
        if self._start is not None and (
            self._is_stop[token] or not self._matcher.try_consume_tokens([token])
        ):
            return False
        self._seen.append(token)
        if (
            self._start is None
            and self._decode
            and END_THINK in self._decode(self._seen[-_TAG_TOKENS:])
        ):
            self._start = len(self._seen)
        return True


class Grammars:
    """Those of one model."""

    def __init__(self, model: TextModel) -> None:
        self._model = model

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer = self._model.tokenizer
        stops = sorted(id_ for id_ in self._model.stop_ids if id_ < tokenizer.vocab_size)
        try:
            return LLTokenizer(tokenizer.definition, tokenizer.vocab_size, stops)
        except ValueError as error:
            raise UsageError(f"This tokenizer has no grammars ({summary_of(error)}).") from None

    def compile(
        self,
        schema: Any,
        tools: Sequence[Tool],
        form: CallForm | None,
        request: Request,
        is_thinking: bool,
    ) -> Callable[[], Matcher]:
        """Of an answer that fits `schema`, if there is one, or calls one of `tools`."""
        rules = {} if schema is None else {"answer": _json_rule(schema)}
        choices = list(rules)
        texts = (form.before, form.between, form.after) if form else ("", "", "")
        before, between, after = map(self._spelled, texts)
        for number, tool in enumerate(tools):
            function = tool["function"]
            parameters = function.get("parameters") or {"properties": {}}
            if not isinstance(parameters, dict):
                raise UsageError("A tool's parameters must be a JSON schema.")
            rules[f"arguments{number}"] = _json_rule({"type": "object"} | parameters)
            name = json.dumps(function["name"], ensure_ascii=False)
            choices.append(f"{before} {name} {between} arguments{number} {after}")
        lines = [f"start: /[ \\n]{{1,4}}/? ({' | '.join(choices)})"]
        lark = "\n".join([*lines, *(f"{name}: {rule}" for name, rule in rules.items())])
        if len(lark) > _MOST_SCHEMA_CHARACTERS:
            raise UsageError(f"The schemas have more than {_MOST_SCHEMA_CHARACTERS:,} characters.")
        first = LLMatcher(
            self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS
        )
        if first.is_error():
            raise UsageError(f"The schema cannot be used: {first.get_error().splitlines()[0]}")
        tokenizer = self._model.tokenizer
        every = np.arange(tokenizer.vocab_size)
        is_stop = np.isin(every, list(self._model.stop_ids))
        is_usable = is_stop | ~np.isin(every, list(tokenizer.control_ids - request.allowed_ids))
        decode = tokenizer.decode if is_thinking else None
        return lambda: Matcher(first.deep_copy(), is_stop, is_usable, decode)

    def _spelled(self, text: str) -> str:
        """As a part of a rule. A special token is matched by its id, and never by its letters."""
        added = self._model.tokenizer.added_tokens.items()
        special = {t.content: i for i, t in added if self._tokenizer.is_special_token(i)}
        pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        return " ".join(
            f"<[{special[piece]}]>" if piece in special else json.dumps(piece, ensure_ascii=False)
            for piece in re.split(f"({pattern})", text)
            if piece
        )


def _json_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise UsageError("A JSON schema must be an object.")
    # Parts that must all hold may each name some of an object's keys.
    closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
    return f"%json {json.dumps(closed | {'x-guidance': _JSON_SETTINGS})}"


def _closed(schema: Any) -> Any:
    """An object gets only the keys that its schema names, unless that allows others outright."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    names, required = schema.get("properties"), schema.get("required")
    if names is not None and schema.keys() & {"anyOf", "oneOf", "$ref", "patternProperties"}:
        return schema
    inner = {key: _closed(schema[key]) for key in _SCHEMA_KEYS if key in schema}
    for key in _TABLES_OF_SCHEMAS:
        if isinstance(schema.get(key), dict):
            inner[key] = {name: _closed(each) for name, each in schema[key].items()}
    required = required if isinstance(required, list) else []
    is_closed = isinstance(names, dict) and all(str(name) in names for name in required)
    return ({"additionalProperties": False} if is_closed else {}) | schema | inner
