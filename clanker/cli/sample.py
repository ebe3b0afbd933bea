"""`clanker sample`."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from clanker.cli.live_text import live_text
from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import printable
from clanker.data.template_arguments import template_arg_option
from clanker.errors import UsageError
from clanker.inference.options import (
    DEFAULT_NEW_TOKENS,
    DeviceOptions,
    ParentOptions,
    SamplingOptions,
)
from clanker.options import COUNT, Lines, flag, flag_name, option
from clanker.serialization.tables import Table
from clanker.serialization.text_files import decode

if TYPE_CHECKING:
    from clanker.inference.generation import Generation
    from clanker.inference.loading import Writer
    from clanker.inference.request import Request


@dataclass(frozen=True)
class PromptOptions:
    prompt: tuple[str, ...] | None = option(
        "Text to continue. Repeatable; - reads standard input.", Lines(), multiple=True
    )
    prompt_file: str | None = option(
        "A text file that is one prompt, or JSONL or CSV with a prompt a record.", metavar="FILE"
    )
    text_field: tuple[str, ...] | None = option(
        "The field or column of --prompt-file. Repeatable.",
        Lines(),
        if_unset="prompt",
        multiple=True,
        metavar="F",
    )
    chat: bool | None = flag("Answer the prompt, as a user's message in the model's chat template.")
    template_arg: tuple[str, ...] | None = template_arg_option()
    stop: tuple[str, ...] | None = option(
        "End a sample before this text. Repeatable.", Lines(), multiple=True, metavar="TEXT"
    )
    infill: bool | None = flag(
        "Fill the prompt's gaps instead: <|mask:8|> is eight tokens, and <|mask:1-8|> up to eight."
    )
    rewrite: tuple[str, ...] | None = option(
        "Write these words of the prompt again instead. Repeatable.",
        Lines(),
        multiple=True,
        metavar="WORDS",
    )
    rewrite_worst: int | None = option(
        "Write so many of the prompt's least likely words again instead.", COUNT
    )
    max_new_tokens: int = option("Maximum tokens to generate.", COUNT, default=DEFAULT_NEW_TOKENS)
    samples: int = option("Samples for each prompt.", COUNT, default=1)
    context: int | None = option(
        "The context length, in tokens.", COUNT, if_unset="what it was trained for"
    )

    @property
    def fills(self) -> bool:
        return bool(self.infill or self.rewrite or self.rewrite_worst)

    def check(self) -> None:
        ways = ("infill", "rewrite", "rewrite_worst", "chat")
        if len(chosen := [flag_name(name) for name in ways if getattr(self, name)]) > 1:
            raise UsageError(f"{chosen[0]} excludes {chosen[1]}. Give one.")
        if self.fills and self.stop:
            raise UsageError(f"{chosen[0]} gives the whole text, so it excludes --stop.")
        if self.template_arg and not self.chat:
            raise UsageError("--template-arg needs --chat.")


@command_of(
    PromptOptions,
    SamplingOptions,
    ParentOptions,
    DeviceOptions,
    OutputOptions,
    arguments="MODEL",
    example='clanker sample checkpoints/08b --prompt "The sea was" --max-new-tokens 64',
)
def command(
    name: str,
    options: PromptOptions,
    sampling: SamplingOptions,
    parent: ParentOptions,
    device: DeviceOptions,
    output: OutputOptions,
) -> None:
    """Generate text, fill gaps or edit. MODEL is a run, a checkpoint, an export or a Hub id."""
    from clanker.model_loading.files import open_model

    options.check()
    files, prompts = open_model(name).with_parent_at(parent.parent), read_prompts(options)

    from clanker.inference.loading import load_writer

    model = load_writer(files, device.device, device.compiled)
    model.set_template_arguments(options.template_arg)
    sampling = model.chat_defaults(sampling) if options.chat else sampling
    asked = [(prompt, number) for prompt in prompts for number in range(options.samples)]
    requests = [_request(model, prompt, number, options) for prompt, number in asked]
    generator = model.generator(requests, options.context)
    with live_text(sys.stdout.isatty() and not output.json, new_only=bool(options.chat)) as watch:
        generations = generator.run(requests, sampling, watch)
    records = [
        _record(prompt, generation, options)
        for (prompt, _), generation in zip(asked, generations, strict=True)
    ]
    if output.json:
        for record in records:
            print_json(record)
    else:
        print(printable("\n\n---\n\n".join(record["text"] for record in records)))


def _request(model: "Writer", prompt: str, number: int, options: PromptOptions) -> "Request":
    from clanker.inference.filling import doubted, filled, rewritten

    if options.infill:
        return filled(model, prompt, number)
    if options.rewrite:
        return rewritten(model, prompt, options.rewrite, number)
    if options.rewrite_worst:
        return doubted(model, prompt, options.rewrite_worst, number)
    limits = (options.max_new_tokens, number, options.stop or ())
    if options.chat:
        return model.answer([{"role": "user", "content": prompt}], *limits)
    return model.continuation(prompt, *limits)


def _record(prompt: str, generation: "Generation", options: PromptOptions) -> Table:
    """With --chat it holds the conversation too, so that prep can read it as one."""
    record: Table = {"prompt": prompt, "text": prompt + generation.text}
    if options.fills:
        record["text"] = generation.whole_text
    elif options.chat:
        turns = {"user": prompt, "assistant": generation.text}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        record |= {"text": generation.text, "messages": messages}
    return record | {
        "new_tokens": generation.new_tokens,
        "passes": generation.passes,
        "finish_reason": generation.finish_reason,
    }


def read_prompts(options: PromptOptions) -> list[str]:
    prompts = [_standard_input() if prompt == "-" else prompt for prompt in options.prompt or ()]
    if options.prompt_file == "-":
        prompts.append(_standard_input())
    elif options.prompt_file:
        from clanker.prep.texts import read_prompt_file

        prompts += read_prompt_file(options.prompt_file, options.text_field)
    return prompts or [""]


def _standard_input() -> str:
    text = decode(sys.stdin.buffer.read(), "Standard input", newline="")
    return text.replace("\r\n", "\n").removesuffix("\n")
