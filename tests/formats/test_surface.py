"""The flags, variables and Python names that any release offered are still there."""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import PurePosixPath

import pytest

import clanker as package
from clanker.cloud import options as cloud_options
from clanker.cloud import verbs
from clanker.options import declare
from tests.formats.releases import NAMES, Release


@pytest.fixture(params=NAMES)
def recorded(request):
    return Release(request.param).recorded


def as_set(variables):
    return {variables} if isinstance(variables, str) else set(variables)


def assert_still_declared(released, parameters):
    declared = {name: parameter for parameter in parameters for name in parameter.opts}
    assert declared.keys() >= released.keys()
    for name, then in released.items():
        assert as_set(declared[name].envvar) >= as_set(then["variable"]), name
        for choice in then["choices"]:
            assert declared[name].type.convert(choice, None, None) == choice


def test_each_command_keeps_its_flags_variables_and_choices(recorded):
    for command, flags in recorded["flags"].items():
        parameters = importlib.import_module(f"clanker.cli.{command}").command.params
        assert_still_declared(flags, parameters)


def test_modal_keeps_its_flags(recorded):
    groups = filter(dataclasses.is_dataclass, vars(cloud_options).values())
    parameters = [parameter for group in groups for parameter in declare(group)]
    assert_still_declared(recorded["modal_flags"], parameters)


@pytest.mark.parametrize(("verb", "flags"), Release("f3131dd").recorded["modal_verbs"].items())
def test_a_verb_of_modal_keeps_its_flags(verb, flags, capsys):
    verbs.parse([*verb.split(), "--help"], PurePosixPath("/"))
    assert set(re.findall(r"--[\w-]+", capsys.readouterr().out)) >= set(flags)


def test_python_keeps_its_names_and_arguments(recorded):
    for name, arguments in recorded["python"].items():
        *path, last = name.split(".")
        owner = functools.reduce(getattr, path, package)
        assert hasattr(owner, last) or last in owner.__dataclass_fields__, name
        if arguments:
            now = inspect.signature(getattr(owner, last)).parameters
            assert [argument for argument in now if argument in arguments] == arguments, name
