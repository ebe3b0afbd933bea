"""Imports run one way, from the top of the table in docs/architecture.md to its bottom."""

import ast
import dataclasses
import functools
import importlib.util
import re
import sys
import typing

import pytest

import clanker
from clanker.recipe.schema import Recipe
from clanker.run_folder.records import CheckpointRecord
from tests.support.commands import ROOT


@functools.cache
def layers():
    """Each package's row in the manual's table. What is not listed lies below them all."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(rows) for name in re.findall(r"`(\w+)", cell)}


def modules():
    """The source of every module, however deep, by the name that it is imported as."""
    paths = [*ROOT.glob("clanker/**/*.py"), *ROOT.glob("model/**/*.py"), ROOT / "sizes.py"]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {
        "clanker." + name.removeprefix("clanker."): path.read_text(encoding="utf-8")
        for name, path in zip(names, paths, strict=True)
    }


def imports(module, source):
    """Relative imports, those inside functions and those for type checkers count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(written, module.rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def libraries(module, source):
    """What it imports from outside the package and the standard library."""
    names = {name.partition(".")[0] for name in imports(module, source)}
    return names - {"clanker", *sys.stdlib_module_names}


def upward_imports(module, source):
    rows, own = layers(), module.split(".")[1]
    packages = {n.split(".")[1] for n in imports(module, source) if n.startswith("clanker.")}
    return sorted(n for n in packages & rows.keys() - {own} if rows[n] <= rows.get(own, len(rows)))


def test_every_package_has_a_row():
    packages = {path.parent.name for path in ROOT.glob("clanker/*/__init__.py")}
    assert packages <= layers().keys()


def test_a_package_imports_only_from_rows_below_its_own():
    sources = modules()
    del sources["clanker.__init__"], sources["clanker.__main__"]
    assert "clanker.model.objectives.base" in sources
    found = {module: upward_imports(module, source) for module, source in sources.items()}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        (
            "clanker.run_folder.run",
            "def f():\n    from clanker.training.engines.pytorch.engine import TorchEngine",
        ),
        ("clanker.run_folder.run", "import clanker.training.engines.pytorch.engine"),
        ("clanker.console.log", "from clanker import training"),
        ("clanker.model.objectives.base", "from ...training import engine"),
    ],
)
def test_an_upward_import_is_found(module, source):
    assert upward_imports(module, source) == ["training"]


def test_the_mathematics_needs_torch_and_numpy_alone():
    for module, source in modules().items():
        if (package := module.split(".")[1]) in ("model", "sizes"):
            alone = module.removeprefix("clanker.")  # as when its folder is copied elsewhere
            names = {name.partition(".")[0] for name in imports(alone, source)}
            assert names - sys.stdlib_module_names <= {"torch", "numpy", package}, module


def test_the_package_imports_nothing_of_the_checkout_and_modal_in_one_module():
    above = {"modal_app", "a100_train", "train", "prep", "tests", "benchmarks", "model", "sizes"}
    used = {module: libraries(module, source) for module, source in modules().items()}
    assert {module: names & above for module, names in used.items() if names & above} == {}
    assert [module for module in used if "modal" in used[module]] == ["clanker.cloud.adapter"]
    with_jax = {module.rpartition(".")[0] for module in used if "jax" in used[module]}
    assert with_jax == {"clanker.training.engines.xla"}


@pytest.mark.parametrize("name", ["benchmarks", "train", "tests", "modal_app"])
def test_only_model_and_sizes_are_borrowed_from_the_checkout(name):
    assert importlib.util.find_spec(f"clanker.{name}") is None
    assert importlib.util.find_spec("clanker.model") and importlib.util.find_spec("clanker.sizes")
    assert callable(clanker.train)


def option_classes_in(hint):
    if not dataclasses.is_dataclass(hint):
        return {name for inner in typing.get_args(hint) for name in option_classes_in(inner)}
    if any("click" in field.metadata for field in dataclasses.fields(hint)):
        return {hint.__name__}
    hints = typing.get_type_hints(hint).values()
    return {name for inner in hints for name in option_classes_in(inner)}


@pytest.mark.parametrize("stored", [CheckpointRecord, Recipe])
def test_no_stored_type_is_a_class_of_options(stored):
    """Or a new flag would change a format. A checkpoint's record holds run.json and meta.json."""
    assert option_classes_in(stored) == set()
