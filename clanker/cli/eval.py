"""`clanker eval`."""

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import printable
from clanker.evaluation.options import EvalOptions
from clanker.inference.options import DeviceOptions, ParentOptions


@command_of(
    EvalOptions,
    ParentOptions,
    DeviceOptions,
    OutputOptions,
    arguments="MODEL",
    example="clanker eval checkpoints/08b --seq-len 2048",
)
def command(
    name: str,
    options: EvalOptions,
    parent: ParentOptions,
    device: DeviceOptions,
    output: OutputOptions,
) -> None:
    """Score a model. MODEL is a run, a checkpoint, an export or a Hub id."""
    from clanker.model_loading.files import open_model

    options.check()
    files = open_model(name).with_parent_at(parent.parent)
    files.warn_if_interim()
    from clanker.evaluation.command import evaluate
    from clanker.evaluation.speed import speed_of
    from clanker.inference.loaded_model import LoadedModel
    from clanker.inference.loading import load_writer
    from clanker.monitoring.lengths_page import render_lengths

    if options.speed:
        table, words = speed_of(load_writer(files, device.device, device.compiled), options)
    else:
        table, words = evaluate(LoadedModel(files, device.device, device.compiled), options)
    if options.plot:
        options.plot.write_text(render_lengths(files.name, table["lengths"]), encoding="utf-8")
        words += f"\nThe plot is in {options.plot}."
    if output.json:
        print_json(table)
    else:
        print(printable(words))
