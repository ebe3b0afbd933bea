"""Arguments of a chat template, such as `enable_thinking`, as a flag or as Python gives them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from clanker.errors import UsageError
from clanker.options import Lines, option

_WORDS = {"true": True, "false": False, "none": None}  # as Jinja and Python spell them
_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


def template_arg_option() -> Any:
    return option(
        "An argument of the chat template, such as enable_thinking=false. Repeatable.",
        Lines(),
        metavar="NAME=VALUE",
        multiple=True,
    )


def template_arguments(given: Mapping[str, Any] | Iterable[str] | None) -> dict[str, Any]:
    """From a mapping, or from NAME=VALUE texts, whose value is JSON or else text."""
    texts = [given] if isinstance(given, str) else given or ()
    arguments = dict(given) if isinstance(given, Mapping) else dict(map(_parsed, texts))
    for name in arguments:
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"{name!r} is not a name that a template argument can have.")
        if name in _RESERVED:
            raise UsageError(f"{name} is not a template argument: it is always set for you.")
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"A template argument must be a JSON value: {error}.") from None
    return arguments


def as_flags(given: Mapping[str, Any] | Iterable[str] | None) -> tuple[str, ...]:
    """One spelling for the same arguments, so that they name the same data."""
    pairs = sorted(template_arguments(given).items())
    return tuple(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)


def _parsed(text: str) -> tuple[str, Any]:
    name, found, value = text.partition("=")
    if not found:
        raise UsageError(
            f"--template-arg takes NAME=VALUE, such as enable_thinking=false, not {text!r}."
        )
    try:
        return name.strip(), json.loads(value)
    except ValueError:
        return name.strip(), _WORDS.get(value.strip().lower(), value)
