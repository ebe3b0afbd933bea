"""--set TABLE.FIELD=VALUE: one field of a recipe, changed from the command line."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError
from clanker.recipe.files import parse_value
from clanker.recipe.schema import DrafterSettings, Optimizer, Recipe, Schedule, Shape, Stage
from clanker.serialization.tables import Table, from_table, read_field, to_table

_TABLES = {
    "model": Shape,
    "optimizer": Optimizer,
    "schedule": Schedule,
    "data": StoredOptions,
    "drafter": DrafterSettings,
    "stages": Stage,
}


@dataclasses.dataclass(frozen=True)
class Override:
    table: str | None  # None for a field at the top
    field: str
    value: Any
    stage: int | None = None  # counted from 1. None is every stage that has the field

    @property
    def path(self) -> str:
        return ".".join(str(part) for part in (self.table, self.stage, self.field) if part)


def split_assignment(text: str) -> tuple[str, str]:
    path, equals, value = (part.strip() for part in text.partition("="))
    if not (path and equals and value):
        raise UsageError(
            f"--set {text} needs a field and a value, as in --set optimizer.matrix_lr=0.01."
        )
    return path.lower().replace("-", "_"), value


def parse_override(text: str) -> Override:
    """The value is TOML's, but text needs no quotes."""
    path, written = split_assignment(text)
    where, value = f"--set {text}", parse_value(written)
    match path.split("."):
        case [name] if name in _TABLES:
            raise UsageError(f"{where} names a whole table. Write {name}.FIELD=VALUE.")
        case [name]:
            _refuse_misplaced(name, where)
            return Override(None, name, read_field(Recipe, name, value, where))
        case ["stages", number, name] if number.isdecimal() and int(number):
            return Override("stages", name, read_field(Stage, name, value, where), int(number))
        case [table, name] if table in _TABLES:
            return Override(table, name, read_field(_TABLES[table], name, value, where))
    raise UsageError(
        f"{where} names no field. The tables are {', '.join(_TABLES)}, and stages are counted from "
        "1, as in stages.2.span."
    )


def _refuse_misplaced(name: str, where: str) -> None:
    if name in (field.name for field in dataclasses.fields(Recipe)):
        return
    if name in ("lr", "learning_rate"):
        raise UsageError(f"{where}: a recipe has several learning rates. Use --lr-scale.")
    for table, kind in _TABLES.items():
        if name in (field.name for field in dataclasses.fields(kind)):
            raise UsageError(f"{where} lacks the field's table. Write {table}.{name}.")


def parse_overrides(texts: Sequence[str] | None) -> list[Override]:
    overrides: dict[str, Override] = {}
    for override in map(parse_override, texts or ()):
        if overrides.setdefault(override.path, override) != override:
            raise UsageError(f"--set gives {override.path} two values. Give one.")
    return list(overrides.values())


def as_table(overrides: Sequence[Override]) -> Table:
    """In the form of a recipe file. Stages are left out, since a file replaces all of them."""
    table: Table = {}
    for override in overrides:
        if override.table != "stages":
            place = table.setdefault(override.table, {}) if override.table else table
            place[override.field] = to_table(override.value)
    return table


def with_stage_overrides(recipe: Recipe, overrides: Sequence[Override]) -> Recipe:
    """A numbered stage's own value outranks one for every stage."""
    tables = to_table(recipe.stages)
    for override in sorted(overrides, key=lambda each: each.stage or 0):
        if override.table == "stages":
            for index in _stages_meant(recipe, override):
                tables[index][override.field] = to_table(override.value)
    stages = tuple(from_table(Stage, table, "--set") for table in tables)
    return dataclasses.replace(recipe, stages=stages)


def _stages_meant(recipe: Recipe, override: Override) -> list[int]:
    count = len(recipe.stages)
    if override.stage and override.stage > count:
        raise UsageError(f"--set {override.path}: this recipe's stages are 1 to {count}.")
    if override.stage:
        return [override.stage - 1]
    owners = [n for n, each in enumerate(recipe.stages) if override.field in each.kind.own_settings]
    return owners or list(range(count))
