"""The command line of `modal run modal_app.py`.

A verb is first parsed and checked, with no network, and returns what there is to do. So a mistake
is refused before Modal builds an image.
"""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import click

from clanker.cli.export import ExportOptions
from clanker.cli.sample import PromptOptions, read_prompts
from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.cloud import chains
from clanker.cloud.endpoint import Endpoint, ModelOptions
from clanker.cloud.laptop import Laptop, check_session, describe_account
from clanker.cloud.options import (
    ChainOptions,
    CloudOptions,
    DownloadOptions,
    IdleOptions,
    SecretOptions,
    SmokeOptions,
    StopOptions,
    TailOptions,
    ToolOptions,
    WhichRun,
)
from clanker.cloud.overview import print_runs
from clanker.cloud.stopping import stop_session
from clanker.cloud.sweep_trainer import ModalTrainer
from clanker.cloud.uploads import Uploads
from clanker.console.log import printable
from clanker.console.suggestions import MODAL_RUN, modal_command
from clanker.devices.gpu_specs import parse_gpu
from clanker.errors import UsageError
from clanker.evaluation.options import EvalOptions
from clanker.hub_mirror.options import MirrorOptions
from clanker.inference.options import SamplingOptions
from clanker.launch.options import MAIN_OPTIONS, LaunchOptions
from clanker.options import to_arguments
from clanker.planning.modal_hardware import Hardware
from clanker.run_control.status import describe
from clanker.run_folder.lookup import RUNS_ROOT
from clanker.run_folder.run import check_run_name
from clanker.sweeps.pilots import SWEEP_HELP, SweepOptions, plan_pilots, sweep_name
from clanker.sweeps.sweep import Sweep

Action = Callable[[Laptop], int | None]


@dataclasses.dataclass(frozen=True)
class GpuAction:
    """An action that will ask for this GPU, which Modal may refuse to the workspace."""

    gpu: str
    action: Action

    def __call__(self, laptop: Laptop) -> int | None:
        return self.action(laptop)


def _root() -> PurePosixPath:
    return click.get_current_context().obj


def _name(which: WhichRun) -> str:
    return check_run_name(which.run or which.size)


@command_of(
    LaunchOptions,
    CloudOptions,
    SmokeOptions,
    first=f"{MAIN_OPTIONS} gpu max_dollars",
    example=f"{MODAL_RUN} --size 08b --hours 12",
)
def train(options: LaunchOptions, cloud: CloudOptions, smoking: SmokeOptions) -> Action:
    """Prepare the data on CPUs, then train for one session. Put --detach after `modal run`.

    The other verbs come first: list, status, stop, download, push, prep, smoke, eval, sample,
    serve, export, chain, sweep.
    """
    check_session(options, cloud, _root())
    kind = "smoke" if smoking.smoke else "train"
    return GpuAction(cloud.gpu, lambda laptop: laptop.session(options, cloud, kind))


@command_of(LaunchOptions, CloudOptions, example=f"{MODAL_RUN} prep --size 08b")
def prep(options: LaunchOptions, cloud: CloudOptions) -> Action:
    """Start a run and prepare its data, with no GPU."""
    check_session(options, cloud, _root())
    return lambda laptop: laptop.session(options, cloud, "prep")


@command_of(LaunchOptions, CloudOptions, example=f"{MODAL_RUN} smoke --size 08b")
def smoke(options: LaunchOptions, cloud: CloudOptions) -> Action:
    """Prove the image, the GPU, the volumes and the token with a few real steps."""
    check_session(options, cloud, _root())
    return GpuAction(cloud.gpu, lambda laptop: laptop.session(options, cloud, "smoke"))


@command_of(
    LaunchOptions,
    CloudOptions,
    ChainOptions,
    example=f"{MODAL_RUN} chain --size 08b --budget-hours 200 --max-dollars 700",
)
def chain(options: LaunchOptions, cloud: CloudOptions, asked: ChainOptions) -> Action:
    """Have the deployed app run sessions until the budget is spent."""
    if sum(map(bool, (asked.list, asked.pause, asked.resume))) > 1:
        raise UsageError("--list, --pause and --resume exclude each other.")
    check_session(options, cloud, _root())
    if importlib.util.find_spec("cronsim"):  # only to refuse sooner: the deployed app checks too
        chains.check_schedule(asked.cron, asked.timezone)
    return lambda laptop: laptop.chain(options, cloud, asked)


@command_of(
    LaunchOptions,
    SweepOptions,
    CloudOptions,
    first="lr_scale set size source steps gpu max_dollars run",
    reworded=SWEEP_HELP,
    example=f"{MODAL_RUN} sweep --size 08b --lr-scale 0.5,1,2 --max-dollars 10",
)
def sweep(options: LaunchOptions, asked: SweepOptions, cloud: CloudOptions) -> Action:
    """Train a short pilot for each of the given values, and name the best.

    This command starts each pilot, and the same command goes on if it is stopped.
    """
    pilots = plan_pilots(options, asked)
    for pilot in pilots:
        check_session(pilot.options, cloud, _root())

    def run(laptop: Laptop) -> None:
        trainer, report = ModalTrainer(laptop, cloud), Path(f"{sweep_name(options)}.html")
        outcome = Sweep(pilots, trainer, cloud.max_dollars).run(report)
        if outcome.views:
            print(printable(str(outcome)))
        if outcome.stopped_by:
            raise outcome.stopped_by

    return GpuAction(cloud.gpu, run)


@command_of(WhichRun, TailOptions, OutputOptions, example=f"{MODAL_RUN} status --run 08b")
def status(which: WhichRun, options: TailOptions, output: OutputOptions) -> Action:
    """Show where a run stands, what it has cost, and the end of its log."""
    name = _name(which)

    def show(laptop: Laptop) -> None:
        run, chain_line = laptop.run(name), laptop.describe_chain(name)
        with_volume_names = laptop.services.with_volume_names
        try:
            standing, account = run.status(), run.account()
        except UsageError as error:
            message = f"{error} {chain_line}\n{with_volume_names(run.log_tail(10))}"
            raise UsageError(message.strip()) from None
        if output.json:
            print_json(
                {**dataclasses.asdict(standing), "dollars": account.spent, "chain": chain_line}
            )
            return
        lines = [describe(standing), describe_account(account), chain_line]
        lines.append(run.log_tail(options.tail))
        print(printable(with_volume_names("\n".join(filter(None, lines)))))

    return show


@command_of(OutputOptions, example=f"{MODAL_RUN} list")
def list_(output: OutputOptions) -> Action:
    """Show every run on the volume: its state, its progress and what it has cost."""
    return lambda laptop: print_runs(laptop, bool(output.json))


@command_of(WhichRun, StopOptions, example=f"{MODAL_RUN} stop --run 08b")
def stop(which: WhichRun, options: StopOptions) -> Action:
    """End a run's session after a save, or by force if none comes, and pause its chain."""
    name = _name(which)

    def ask(laptop: Laptop) -> None:
        services = laptop.services
        alive, chained = services.is_alive(name), chains.read_chain(services, name) is not None
        if not alive and not chained and not laptop.run(name).exists():
            raise laptop.run(name).missing_error()
        services.ask_to_stop(name)
        if chained:
            chains.pause(services, name)
        idle = f"No session of {name} is running."
        print(stop_session(services, name, options.wait) if alive else idle)
        if alive and (advice := laptop.after_stop(name)):
            print(advice)
        if chained:
            print(laptop.describe_chain(name))

    return ask


@command_of(
    WhichRun, MirrorOptions, SecretOptions, example=f"{MODAL_RUN} push --run 08b --hf-repo you/name"
)
def push(which: WhichRun, options: MirrorOptions, access: SecretOptions) -> Action:
    """Upload a run's newest checkpoint to its mirror, from CPUs on Modal."""
    name = _name(which)
    options.check()

    def run(laptop: Laptop) -> None:
        if laptop.services.is_alive(name):
            stopping = modal_command("stop", name)
            raise UsageError(f"A session of {name} is running. End it first with `{stopping}`.")
        arguments = ["push", *to_arguments(options)]
        laptop.use_model(name, arguments, laptop.uploads(), None, access.secret)
        print(f"The mirror of {name} is up to date.")

    return run


@command_of(WhichRun, DownloadOptions, example=f"{MODAL_RUN} download --run 08b --out my-model")
def download(which: WhichRun, options: DownloadOptions) -> Action:
    """Bring a run's weights, or a whole checkpoint, to this machine."""
    name = _name(which)
    out = options.out or (RUNS_ROOT / name if options.whole else Path(f"{name}-weights"))

    def fetch(laptop: Laptop) -> None:
        checkpoint = laptop.run(name).download(out, options.step, bool(options.whole))
        print(printable(f"Step {checkpoint.step} is in {checkpoint.path}."))

    return fetch


@command_of(
    WhichRun, EvalOptions, ToolOptions, OutputOptions, example=f"{MODAL_RUN} eval --run 08b"
)
def evaluate(
    which: WhichRun, options: EvalOptions, tool: ToolOptions, output: OutputOptions
) -> Action:
    """Score a run on Modal."""
    name, gpu = _name(which), tool.gpu
    parse_gpu(gpu)
    options.check()
    if options.judge or options.plot:
        raise UsageError("--judge and --plot run on your own machine: `download` first.")

    def run(laptop: Laptop) -> None:
        uploads = laptop.uploads()
        text = options.text and uploads.source(options.text)
        against = options.against and uploads.model(options.against)
        prompts = options.prompt_file and uploads.source(options.prompt_file)
        there = dataclasses.replace(options, text=text, against=against, prompt_file=prompts)
        there = dataclasses.replace(
            there, task_dir=options.task_dir and uploads.folder(options.task_dir)
        )
        arguments = ["eval", *to_arguments(there), *to_arguments(output)]
        scores = laptop.use_model(name, arguments, uploads, gpu, tool.secret)
        print(scores if output.json else laptop.services.with_volume_names(scores), end="")

    return GpuAction(gpu, run)


@command_of(
    WhichRun,
    PromptOptions,
    SamplingOptions,
    ToolOptions,
    OutputOptions,
    example=f'{MODAL_RUN} sample --run 08b --prompt "The sea was"',
)
def sample(
    which: WhichRun,
    prompts: PromptOptions,
    sampling: SamplingOptions,
    tool: ToolOptions,
    output: OutputOptions,
) -> Action:
    """Generate text from a run on Modal."""
    name, gpu = _name(which), tool.gpu
    parse_gpu(gpu)

    def run(laptop: Laptop) -> None:
        uploads = laptop.uploads()
        there = _prompts_for_container(prompts, uploads)
        arguments = ["sample", *to_arguments(there), *to_arguments(sampling), *to_arguments(output)]
        print(laptop.use_model(name, arguments, uploads, gpu, tool.secret), end="")

    return GpuAction(gpu, run)


def _prompts_for_container(prompts: PromptOptions, uploads: Uploads) -> PromptOptions:
    """Standard input is read here. A file is read there, where the readers' packages are."""
    if prompts.prompt_file is None or prompts.prompt_file == "-":
        return dataclasses.replace(prompts, prompt=tuple(read_prompts(prompts)), prompt_file=None)
    typed = prompts.prompt and tuple(read_prompts(dataclasses.replace(prompts, prompt_file=None)))
    return dataclasses.replace(
        prompts, prompt=typed, prompt_file=uploads.source(prompts.prompt_file)
    )


@command_of(
    WhichRun, ToolOptions, IdleOptions, ModelOptions, example=f"{MODAL_RUN} serve --run smol"
)
def serve(which: WhichRun, tool: ToolOptions, idle: IdleOptions, options: ModelOptions) -> Action:
    """Serve a run with OpenAI's protocol, on a GPU that runs only while requests come."""
    endpoint = Endpoint(
        _name(which),
        tuple(to_arguments(options)),
        Hardware.with_gpu(tool.gpu),
        idle.idle_seconds,
        tool.secret,
    )
    return GpuAction(tool.gpu, lambda laptop: laptop.serve(endpoint))


@command_of(WhichRun, ExportOptions, example=f"{MODAL_RUN} export --run 08b --out my-model")
def export(which: WhichRun, options: ExportOptions) -> Action:
    """Export a run on Modal, and bring the result to this machine."""
    name = _name(which)
    return lambda laptop: laptop.export(name, options.format, options.out)


_VERBS = {
    "list": list_,
    "status": status,
    "stop": stop,
    "download": download,
    "push": push,
    "prep": prep,
    "smoke": smoke,
    "eval": evaluate,
    "sample": sample,
    "serve": serve,
    "export": export,
    "chain": chain,
    "sweep": sweep,
}


def needs_image(arguments: Sequence[str]) -> bool:
    """These verbs start no container of their own app. A chain's are those of the deployed one."""
    return not arguments or arguments[0] not in ("list", "status", "stop", "download", "chain")


def parse(arguments: Sequence[str], root: PurePosixPath) -> Action | int:
    """What there is to do, or an exit code if --help was all of it."""
    if "--detach" in arguments:
        raise UsageError("--detach comes before the file: `modal run --detach modal_app.py ...`.")
    command, program = train, MODAL_RUN
    if arguments and not arguments[0].startswith("-"):
        verb, *arguments = arguments
        if verb not in _VERBS:
            raise UsageError(f"There is no verb {verb!r}. The verbs are {', '.join(_VERBS)}.")
        command, program = _VERBS[verb], f"{MODAL_RUN} {verb}"
    return command.main(arguments, program, standalone_mode=False, obj=root, max_content_width=100)
