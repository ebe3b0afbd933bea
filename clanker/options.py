"""Declaring an option once: as a dataclass field that is also a flag and a CLANKER_ variable.

An option with a fixed default holds it, as any dataclass field does. An option whose value depends
on something else, such as a stored run or the size, is None until it is given, so that a default
never conflicts with a run that resumes. A field may hold another group of options. A group's
`HEADING` is its heading in --help.
"""

import dataclasses
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from clanker.console.log import log
from clanker.errors import UsageError

T = TypeVar("T")


class FiniteRange(click.FloatRange):
    """A range of numbers that also refuses nan and inf, which click lets through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class WholeNumber(click.IntRange):
    name = "whole number"


class Lines(click.types.StringParamType):
    """Text for an option that repeats. Its variable holds a value a line, so paths keep spaces."""

    envvar_list_splitter = "\n"


POSITIVE = FiniteRange(min=0, min_open=True)
COUNT = WholeNumber(min=1)
PATH = click.Path(path_type=Path)


def option(
    help: str, type: Any = str, *, default: Any = None, if_unset: str = "", **click_settings: Any
) -> Any:
    """A field that is an option. Without a `default`, `if_unset` says in --help what applies."""
    shown = if_unset if default is None else str(default).removesuffix(".0")
    settings = {"help": help, "type": type, "show_default": shown, **click_settings}
    if isinstance(type, click.IntRange):
        settings.setdefault("metavar", "N")
    return dataclasses.field(default=default, metadata={"click": settings})


def flag(help: str, **click_settings: Any) -> Any:
    """A field that is True when its flag is given."""
    return option(help, bool, is_flag=True, **click_settings)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


class GroupedOption(click.Option):
    heading = "Options"


def declare(cls: Any) -> list[click.Parameter]:
    """The click options of a dataclass, and of the groups within it."""
    declared: list[click.Parameter] = []
    for field in dataclasses.fields(cls):
        if "click" not in field.metadata:
            declared += declare(field.default_factory)
            continue
        settings = {"envvar": f"CLANKER_{field.name.upper()}", **field.metadata["click"]}
        parameter = GroupedOption([flag_name(field.name)], **settings)
        parameter.heading = getattr(cls, "HEADING", parameter.heading)
        declared.append(parameter)
    return declared


def _variables(parameter: click.Parameter) -> Sequence[str]:
    """An option may have several variables. The first that is set counts."""
    return [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []


def unset_variables(*groups: Any) -> dict[str, str]:
    """For a child whose command line already says all that these options' variables did."""
    parameters = (parameter for group in groups for parameter in declare(group))
    return {name: "" for parameter in parameters for name in _variables(parameter)}


def log_variables_used(context: click.Context) -> None:
    """Say which values came from the environment, since a forgotten variable is hard to find."""
    for parameter in context.command.params:
        if context.get_parameter_source(str(parameter.name)) is ParameterSource.ENVIRONMENT:
            name = next(name for name in _variables(parameter) if os.environ.get(name))
            is_secret = getattr(parameter, "hide_input", False)
            value = "[hidden]" if is_secret else shlex.quote(os.environ[name])
            log.info("%s comes from the environment: %s=%s", parameter.opts[0], name, value)


def collect(cls: type[T], parsed: Mapping[str, Any]) -> T:
    """Fill a dataclass from what click parsed."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if "click" not in field.metadata:
            values[field.name] = collect(field.default_factory, parsed)  # type: ignore[arg-type]
        elif parsed[field.name] is not False and parsed[field.name] not in (None, ()):
            values[field.name] = parsed[field.name]
    return cls(**values)


def checked(cls: type[T], values: Mapping[str, Any]) -> T:
    """Fill a dataclass from keyword arguments, which are held to the same rules as flags."""
    parameters = {str(parameter.name): parameter for parameter in declare(cls)}
    for name in sorted(values.keys() - parameters.keys()):
        raise UsageError(f"There is no option {name!r}. The options are {', '.join(parameters)}.")
    parsed, context = dict.fromkeys(parameters), click.Context(click.Command(None))
    for name, value in values.items():
        if parameters[name].multiple and isinstance(value, str | int | float | os.PathLike):
            value = [value]
        try:
            parsed[name] = parameters[name].type_cast_value(context, value)
        except click.BadParameter as error:
            raise UsageError(f"{name}: {error.message}") from None
    return collect(cls, parsed)


def parse_arguments(cls: type[T], arguments: Sequence[str]) -> T:
    """The inverse of `to_arguments`."""
    command = click.Command(None, params=declare(cls))
    return collect(cls, command.make_context(None, list(arguments)).params)


def given(options: Any) -> Iterator[tuple[str, Any]]:
    """The name and value of each option that is not at its default."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if "click" not in field.metadata:
            yield from given(value)
        elif value != field.default:
            yield field.name, value


def to_arguments(options: Any) -> list[str]:
    """The command line that says what `options` says, and nothing more."""
    arguments = []
    for name, value in given(options):
        if isinstance(value, bool):
            arguments += [flag_name(name)] if value else []
        else:
            items = value if isinstance(value, tuple) else (value,)
            arguments += [f"{flag_name(name)}={item}" for item in items]
    return arguments
