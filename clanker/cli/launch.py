"""`clanker launch`."""

from clanker import _STARTED
from clanker.cli.subcommand import command_of
from clanker.console.streams import protect_output
from clanker.errors import UsageError
from clanker.launch.options import MAIN_OPTIONS, LaunchOptions, MachineOptions


@command_of(
    LaunchOptions,
    MachineOptions,
    first=f"{MAIN_OPTIONS} chain smoke",
    example="clanker launch --size 08b --hours 12",
)
def command(options: LaunchOptions, machine: MachineOptions) -> int:
    """Get the data ready, then train for one session on every GPU of this machine.

    The same command starts a run, continues it, or says that it is finished.
    """
    from clanker.launch.chain import Chain
    from clanker.launch.launcher import launch
    from clanker.launch.smoke import run_smoke

    protect_output()
    machine.require_price(options)
    if machine.chain and (machine.smoke or machine.prepare_only):
        raise UsageError("--chain trains to the end, so it excludes --smoke and --prepare-only.")
    if machine.chain or machine.on_exit:
        return Chain(options, machine, _STARTED).run()
    if machine.smoke:
        return run_smoke(options, machine)
    return launch(options, machine, _STARTED)
