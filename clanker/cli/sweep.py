"""`clanker sweep`."""

from clanker import _STARTED
from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import printable
from clanker.console.streams import protect_output
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.recipe.options import DEFAULT_HOURS
from clanker.sweeps.pilots import SWEEP_HELP, SweepOptions, plan_pilots, sweep_name


@command_of(
    LaunchOptions,
    SweepOptions,
    MachineOptions,
    OutputOptions,
    first="lr_scale set size source steps max_dollars dollars_per_hour run",
    without="prepare_only smoke plan_for chain on_exit",
    reworded={**SWEEP_HELP, "hours": f"The whole sweep's time box. [default: {DEFAULT_HOURS:g}]"},
    example="clanker sweep --size base --lr-scale 0.5,1,2 --steps 200",
)
def command(
    options: LaunchOptions, asked: SweepOptions, machine: MachineOptions, output: OutputOptions
) -> int:
    """Train a short pilot for each of the given values, and name the best.

    The same command resumes a sweep that was stopped.
    """
    from clanker.sweeps.local_trainer import LocalTrainer
    from clanker.sweeps.sweep import Sweep

    protect_output()
    machine.require_price(options)
    pilots = plan_pilots(options, asked)
    trainer = LocalTrainer(machine, options.train.session.ends_at(_STARTED))
    report = machine.runs_root / f"{sweep_name(options)}.html"
    outcome = Sweep(pilots, trainer, machine.max_dollars).run(report)
    if output.json:
        print_json(outcome.as_table())
    elif outcome.views:
        print(printable(str(outcome)))
    if outcome.stopped_by:
        raise outcome.stopped_by
    return 0
