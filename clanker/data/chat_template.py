"""Running a chat template as `transformers` does. It is a stranger's code, so it is sandboxed."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from clanker.data.chat_format import ChatFormat
from clanker.data.messages import Message
from clanker.errors import UsageError


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, with which some templates mark the assistant's text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


class ChatTemplate:
    def __init__(self, chat: ChatFormat) -> None:
        def strftime_now(pattern: str) -> str:
            moment = datetime.fromisoformat(chat.date) if chat.date else datetime.now()
            return moment.strftime(pattern)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        sandbox.filters["tojson"] = _to_json
        tokens = {"eos_token": chat.eos_token, "bos_token": chat.bos_token, **chat.other_tokens}
        sandbox.globals.update({name: token for name, token in tokens.items() if token})
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=strftime_now, tools=None, documents=None
        )
        sandbox.globals.update(chat.arguments or {})
        try:
            self._template = sandbox.from_string(chat.template)
        except jinja2.TemplateError as error:
            raise UsageError(f"The chat template is not valid Jinja: {error}.") from None

    def render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template can fail in any way that Python can
            cause = str(error).rstrip(".")[:300]
            raise UsageError(f"The chat template refuses these messages: {cause}.") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)
