"""The forks that stand in for fresh processes behave as those would."""

import importlib.util
import signal
import subprocess

import pytest

from tests.support import forks
from tests.support.commands import clean_environment, wait_for
from tests.support.fork_server import IMPORTS
from tests.support.runs import last_step, status


def test_every_module_that_is_named_exists():
    """After a module is renamed, the tests would pass as before, and take much longer."""
    names = [*forks.SERVER_OF_MODULE, *(name for some in IMPORTS.values() for name in some)]
    assert [name for name in names if importlib.util.find_spec(name) is None] == []


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_the_stand_in_ends_its_fork(train, run, number, code):
    command = [forks.python(), "-m", "clanker", *map(str, train), "--steps", "1000000"]
    with subprocess.Popen(command, env=clean_environment()) as child:
        wait_for(lambda: last_step(run) or child.poll() is not None)
        child.send_signal(number)
    assert child.returncode == code
    wait_for(lambda: status(run).state == "paused")
