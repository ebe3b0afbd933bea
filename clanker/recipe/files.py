"""Recipes as TOML files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from clanker.errors import UsageError, unreadable_as
from clanker.recipe.schema import Recipe
from clanker.serialization.tables import Table, from_table, to_table
from clanker.serialization.text_files import decode

try:
    from tomllib import TOMLDecodeError, loads
except ModuleNotFoundError:  # a laptop that drives Modal from Python 3.10, where Modal brings this
    from toml import TomlDecodeError as TOMLDecodeError  # type: ignore
    from toml import loads  # type: ignore


def read_table(path: Path) -> Table:
    with unreadable_as(UsageError, f"The recipe {path}"):
        return _parse_table(path.read_bytes(), str(path))


def _parse_table(content: bytes, where: str) -> Table:
    """Any TOML file, also as Windows editors save it."""
    try:
        return loads(decode(content, f"The recipe {where}"))
    except TOMLDecodeError as error:
        raise UsageError(f"The recipe {where} is not valid TOML: {error}.") from None


def parse_value(text: str) -> Any:
    """A TOML value as people type it: any other text stands for itself."""
    try:
        return loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except TOMLDecodeError:
        with suppress(ValueError):  # TOML refuses .5
            return float(text)
        return text


def read_recipe(path: Path) -> Recipe:
    """A complete recipe, as runs and checkpoints store it."""
    return from_table(Recipe, read_table(path), str(path))


def parse_recipe(content: bytes, where: str) -> Recipe:
    return from_table(Recipe, _parse_table(content, where), where)


def encode_recipe(recipe: Recipe) -> bytes:
    import tomli_w  # which a laptop that only has Modal need not have

    table = to_table(recipe)
    stages = [f"\n[[stages]]\n{tomli_w.dumps(stage)}" for stage in table.pop("stages")]
    return (tomli_w.dumps(table) + "".join(stages)).encode()
