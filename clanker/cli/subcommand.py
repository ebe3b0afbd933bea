"""A subcommand: a function of option groups, as a click command with grouped help."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from clanker.options import collect, declare, flag, log_variables_used
from clanker.serialization.tables import json_line


@dataclass(frozen=True)
class OutputOptions:
    json: bool | None = flag("Print JSON.")


class _GroupedCommand(click.Command):
    """Its --help has the options in `first`, and then the others under their groups' headings."""

    first: Sequence[str] = ()
    reworded: Mapping[str, str]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {each.name: each for each in self.get_params(ctx)}
        sections = {"Main options": [options.pop(name) for name in self.first]}
        for each in options.values():
            sections.setdefault(getattr(each, "heading", "Options"), []).append(each)
        if self.first:
            sections["Other options"] = sections.pop("Options")
        for heading, members in sections.items():
            shown = [each for each in members if isinstance(each, click.Option) and not each.hidden]
            if shown:
                with formatter.section(heading):
                    formatter.write_dl([self._entry(each, ctx) for each in shown])

    def _entry(self, option: click.Option, ctx: click.Context) -> tuple[str, str]:
        """Without click's notes on ranges, which a refusal gives when they matter."""
        names, _ = option.get_help_record(ctx) or ("", "")
        note = f" [default: {option.show_default}]" if option.show_default else ""
        words = f"{option.help}{' [required]' if option.required else note}"
        return names, self.reworded.get(str(option.name), words)


def command_of(
    *groups: type,
    arguments: str = "",
    first: str = "",
    without: str = "",
    reworded: Mapping[str, str] | None = None,
    example: str,
) -> Callable[[Any], click.Command]:
    """The function gets the positional `arguments`, then each group filled in.

    Where two groups have an option of one name, the later one declares it, and both get its value.
    The options in `without` are not offered, and those in `reworded` have that help instead.
    """
    names = arguments.split()

    def build(function: Callable[..., Any]) -> click.Command:
        def run(**parsed: Any) -> Any:
            log_variables_used(click.get_current_context())
            values = [parsed[name.rstrip(".").lower()] for name in names]
            parsed |= dict.fromkeys(without.split())
            return function(*values, *(collect(group, parsed) for group in groups))

        positional = [
            click.Argument([name.rstrip(".")], nargs=-1 if "." in name else 1, required=True)
            for name in names
        ]
        declared = (option for group in groups for option in declare(group))
        options = {each.name: each for each in declared if each.name not in without.split()}
        command = _GroupedCommand(
            function.__module__.rpartition(".")[2],
            callback=run,
            params=[*positional, *options.values()],
            help=inspect.getdoc(function),
            short_help=(inspect.getdoc(function) or "").partition("\n")[0],
            epilog=f"\b\nExample:\n  {example}",
        )
        command.first, command.reworded = first.split(), reworded or {}
        return command

    return build


def print_json(table: dict[str, Any]) -> None:
    print(json_line(table), flush=True)
