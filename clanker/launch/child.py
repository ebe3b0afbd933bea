"""One session in a launcher of its own, which a chain or a sweep outlives."""

from collections.abc import Callable

from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.options import to_arguments, unset_variables
from clanker.processes import spawn, supervise


def launch_in_child(
    options: LaunchOptions,
    machine: MachineOptions,
    deadline: float,
    on_signal: Callable[[int], None],
    stdout: int | None = None,
) -> int:
    """Returns its exit code."""
    arguments = [*to_arguments(options), *to_arguments(machine), f"--deadline={deadline}"]
    env = unset_variables(LaunchOptions, MachineOptions)
    child = spawn(["launch", *arguments], env=env, stdout=stdout)
    return supervise([child], deadline, options.train.session.stall_seconds(), on_signal)
