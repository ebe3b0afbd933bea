"""`clanker export`."""

from dataclasses import dataclass
from pathlib import Path

import click

from clanker.cli.subcommand import command_of
from clanker.console.log import printable
from clanker.inference.options import ParentOptions
from clanker.options import PATH, option


@dataclass(frozen=True)
class ExportOptions:
    out: Path = option("The folder to make, or for gguf the file.", PATH, required=True)
    format: str = option(
        "For transformers, vLLM and SGLang; for llama.cpp; or a LoRA alone, for peft.",
        click.Choice(["hf", "gguf", "peft"]),
        default="hf",
    )


@command_of(
    ExportOptions,
    ParentOptions,
    arguments="MODEL",
    example="clanker export checkpoints/08b --out my-model",
)
def command(name: str, options: ExportOptions, parent: ParentOptions) -> None:
    """Write a model in a format that other programs load."""
    from clanker.export.engines import engine_guide
    from clanker.model_loading.files import open_model

    model = open_model(name).with_parent_at(parent.parent)
    model.warn_if_interim()
    if options.format == "gguf" and model.is_drafter:
        from clanker.export.drafter_gguf import write_drafter_gguf

        write_drafter_gguf(model, options.out)
    elif options.format == "gguf":
        from clanker.export.gguf import write_gguf

        write_gguf(model, options.out)
    elif options.format == "peft":
        from clanker.export.peft import write_peft

        write_peft(model, options.out)
    else:
        from clanker.export.hf import write_hf

        write_hf(model, options.out)
    print(printable(f"{model.name} is exported to {options.out}."))
    if model.is_drafter:
        out = str(options.out)
        places = (None, out) if options.format == "gguf" else (out, None)
        print(printable(f"\n{engine_guide(model, *places)}"))
