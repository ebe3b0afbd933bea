"""`clanker chat`."""

import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from clanker.cli.live_text import live_text
from clanker.cli.subcommand import command_of
from clanker.console.log import log, printable
from clanker.data.messages import Message
from clanker.data.template_arguments import template_arg_option
from clanker.errors import import_extra
from clanker.inference.options import (
    DEFAULT_ANSWER_TOKENS,
    DeviceOptions,
    ParentOptions,
    SamplingOptions,
)
from clanker.options import COUNT, flag, option
from clanker.serving.options import PORT, CapacityOptions, ListenOptions

if TYPE_CHECKING:
    from clanker.inference.text_model import TextModel
    from clanker.model_loading.files import ModelFiles

_HELP = "Type a message. /new starts over, and /exit or Ctrl-D ends.\n"


@dataclass(frozen=True)
class ChatOptions:
    system: str | None = option("A system message.", if_unset="the template's own", metavar="TEXT")
    max_new_tokens: int = option(
        "Maximum tokens in an answer.", COUNT, default=DEFAULT_ANSWER_TOKENS
    )
    template_arg: tuple[str, ...] | None = template_arg_option()
    web: bool | None = flag("Use a page in the browser, which also completes and rewrites text.")
    port: int = option("The port of --web; 0 takes a free one.", PORT, default=0)


@command_of(
    ChatOptions,
    SamplingOptions,
    ParentOptions,
    DeviceOptions,
    arguments="MODEL",
    example="clanker chat checkpoints/smol",
)
def command(
    name: str,
    options: ChatOptions,
    sampling: SamplingOptions,
    parent: ParentOptions,
    device: DeviceOptions,
) -> None:
    """Talk to a model, a message a line. /new starts over, and /exit or Ctrl-D ends."""
    from clanker.model_loading.files import open_model

    files = open_model(name).with_parent_at(parent.parent)
    if options.web:
        _in_browser(files, options, sampling, device)
        return

    from clanker.inference.loading import load_writer

    model = load_writer(files, device.device, device.compiled)
    model.require_chat()
    model.set_template_arguments(options.template_arg)
    sampling = model.chat_defaults(sampling)
    generator, limit = model.generator(), options.max_new_tokens
    generator.sampling(sampling)  # a strategy that it lacks is refused before the first message
    if sampling.seed is None:
        sampling = replace(sampling, seed=secrets.randbits(63))
    opening = [{"role": "system", "content": options.system}] if options.system else []
    turns: list[Message] = []
    for number, line in enumerate(_lines()):
        if line == "/new":
            turns = []
            continue
        turns = _truncated(model, opening, [*turns, {"role": "user", "content": line}])
        with live_text(sys.stdout.isatty(), new_only=True) as watch:
            (answer,) = generator.run(
                [model.answer(opening + turns, limit, number)], sampling, watch
            )
        print(printable(answer.text), end="\n\n", flush=True)
        if answer.finish_reason == "length":
            log.info("The answer was cut at --max-new-tokens, %d.", limit)
        turns.append({"role": "assistant", "content": answer.text})


def _in_browser(
    files: "ModelFiles", options: ChatOptions, sampling: SamplingOptions, device: DeviceOptions
) -> None:
    import webbrowser

    from clanker.export.engines import refuse_to_serve_drafter

    refuse_to_serve_drafter(files)
    server = import_extra("clanker.serving.server", "serve", "--web")
    listening = ListenOptions(port=options.port)
    from clanker.inference.loaded_model import LoadedModel
    from clanker.serving.service import Service

    model = LoadedModel(files, device.device, device.compiled)
    model.set_template_arguments(options.template_arg)
    service = Service(model, sampling, CapacityOptions())
    settings = {"system": options.system} if options.system else {}
    if options.max_new_tokens != DEFAULT_ANSWER_TOKENS:
        settings["max_tokens"] = str(options.max_new_tokens)
    with server.listen(listening) as listener:
        address = f"{server.address_of(listener)}/#{urlencode(settings)}".removesuffix("#")
        print(f"The page is at {address} until you press Ctrl-C.", flush=True)
        # A browser in the terminal does not return until it is closed.
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        server.serve(service, listener, listening)


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (which gives `input` its editing keys)
        print(_HELP)
    with suppress(EOFError):
        while (line := input("> " if is_terminal else "").strip()) != "/exit":
            if line == "/help":
                print(_HELP)
            elif line:
                yield line


def _truncated(model: "TextModel", opening: list[Message], turns: list[Message]) -> list[Message]:
    """Less the oldest exchanges, while they leave under a quarter of the context for an answer."""
    kept = turns
    while len(kept) > 1 and len(model.chat_ids(opening + kept)) > 0.75 * model.files.window:
        kept = kept[2:]
    if len(kept) < len(turns):
        log.info("The context is full, so the model forgets the oldest messages.")
    return kept
