"""An option's default stands in its field, and reaches --help, the commands and the Python API."""

import pytest

from clanker.hub_mirror.options import MirrorOptions
from clanker.launch.options import LaunchOptions
from clanker.options import checked, declare, parse_arguments, to_arguments
from clanker.run_control.options import SessionOptions
from clanker.run_folder.records import MirrorTarget

REMEMBERED = MirrorTarget("you/old", "bucket", data=True)


def test_help_shows_the_default_that_applies():
    shown = {option.name: option.show_default for option in declare(SessionOptions)}
    for options in (parse_arguments(SessionOptions, []), checked(SessionOptions, {"hours": None})):
        assert (options.hours, options.val_every) == (12, 250)
    assert (shown["hours"], shown["val_every"]) == ("12", "250")


def test_a_child_gets_a_zero_and_a_recipe_flag_at_its_usual_value_and_nothing_else():
    arguments = ["--size=08b", "--seed=0", "--val-every=0", "--mirror-minutes=0.0", "--scale=4.0"]
    assert to_arguments(parse_arguments(LaunchOptions, arguments)) == arguments


@pytest.mark.parametrize(
    ("options", "stored", "target"),
    [
        (MirrorOptions(), None, None),
        (MirrorOptions(), REMEMBERED, REMEMBERED),
        (MirrorOptions("none"), REMEMBERED, None),
        (MirrorOptions("you/old"), REMEMBERED, REMEMBERED),
        (MirrorOptions("you/new"), REMEMBERED, MirrorTarget("you/new")),
        (MirrorOptions("you/old", "bucket", mirror_data=True), None, REMEMBERED),
    ],
)
def test_a_mirror_is_remembered_until_another_is_named(options, stored, target):
    assert options.target(stored) == target
