"""`clanker launch`: get a run and its data ready, then train on every GPU of this machine."""

from collections.abc import Callable

from clanker.devices.gpu_specs import CARDS, DEFAULT_GPU, card_named
from clanker.devices.probe import Gpus, probe
from clanker.devices.toolchain import warn_of_missing_build_tools
from clanker.errors import UsageError
from clanker.hub_client.failures import HubUnavailableError
from clanker.launch.checks import asked_data, check_values, run_name
from clanker.launch.data import DataRoot
from clanker.launch.options import LaunchOptions, MachineOptions
from clanker.options import to_arguments, unset_variables
from clanker.recipe.resolve import chosen_size
from clanker.run_control.request import SessionRequest
from clanker.run_folder.run import RunFolder
from clanker.system.processes import spawn, supervise
from clanker.training.command import prepare, run_ranks, train


def run_folder(options: LaunchOptions, machine: MachineOptions) -> RunFolder:
    check_values(options)
    try:
        return RunFolder(machine.runs_root / run_name(options))
    except HubUnavailableError:
        folder = RunFolder(machine.runs_root / chosen_size(options.train.recipe))
        if not folder.checkpoints():
            raise
        return folder


def launch(options: LaunchOptions, machine: MachineOptions, started: float) -> int:
    folder, session = run_folder(options, machine), options.train.session
    gpus = Gpus() if machine.prepare_only else probe(session.device)
    # Before the data, which can take long.
    if gpus.count and not gpus.chips and session.compile != "off":
        warn_of_missing_build_tools()
    if gpus.chips and (machine.ranks or 1) > 1:
        raise UsageError("One process drives all of a TPU's chips, so leave --ranks out.")
    card_name = machine.plan_for or ("" if gpus.chips and not card_named(gpus.name) else gpus.name)
    request = SessionRequest(
        options=options.train,
        folder=folder,
        data=DataRoot(machine.data_root, asked_data(options), options.workers.workers),
        gpus=gpus,
        deadline=session.ends_at(started),
        name=options.run,
        card=(card_named(card_name) or CARDS[DEFAULT_GPU]) if card_name else None,
        prepare_only=bool(machine.prepare_only),
        max_dollars=machine.max_dollars,
        started=started,
    )
    ranks = machine.ranks or max(gpus.count, 1)
    if ranks == 1 and not machine.prepare_only:
        return train(request)
    # The data is prepared before the ranks start, so that none of them holds a GPU meanwhile.
    run = prepare(request, ranks)
    if not run.has_work:
        return 0
    if machine.prepare_only:
        print(f"Run {run.record.name} is ready, with its data in {run.record.data_dir}.")
        return 0
    return run_ranks(run, options.train, ranks)


def launch_in_child(
    options: LaunchOptions,
    machine: MachineOptions,
    deadline: float,
    on_signal: Callable[[int], None],
    stdout: int | None = None,
) -> int:
    """One session in a process that a chain or a sweep outlives. Returns its exit code."""
    arguments = [*to_arguments(options), *to_arguments(machine), f"--deadline={deadline}"]
    env = unset_variables(LaunchOptions, MachineOptions)
    child = spawn(["launch", *arguments], env=env, stdout=stdout)
    return supervise([child], deadline, options.train.session.stall_seconds(), on_signal)
