"""The child process in which chat templates run, as `transformers` runs them.

A template is a stranger's code. Jinja's sandbox keeps it from the machine, and this process's
limits stop one that never ends or eats memory. It imports nothing of ours, to start quickly.

A request is a line of JSON with a template, a date and variables. So is its reply.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_CPU_SECONDS = 2.0  # for one conversation, and as much again for each megabyte of it
_MEMORY_BYTES = 2 * 10**9
_ADDED_CHARS = 10**6  # that a template may write, beside ten for each that it is given


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, with which some templates mark the assistant's text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


@lru_cache(maxsize=8)
def _compiled(template: str, date: str | None) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse, strftime_now=partial(_strftime, date), tools=None, documents=None
    )
    return sandbox.from_string(template)


def _strftime(date: str | None, pattern: str) -> str:
    return (datetime.fromisoformat(date) if date else datetime.now()).strftime(pattern)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def _reply(line: bytes) -> tuple[str, str]:
    """How it went, and the text or the cause."""
    template, date, variables = json.loads(line)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS * (1 + len(line) / 1e6))  # which kills
    try:
        text = _compiled(template, date).render(variables)
        return ("text", text) if len(text) <= _ADDED_CHARS + 10 * len(line) else ("memory", "")
    except MemoryError:
        return "memory", ""
    except RecursionError:
        return "time", ""
    except jinja2.TemplateSyntaxError as error:
        return "invalid", str(error)
    except Exception as error:  # a template can fail in any way that Python can
        return "refused", str(error)[:300]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for request in sys.stdin.buffer:
        print(json.dumps(_reply(request)), flush=True)
