"""A user's files as plain strings, for commands that read them without preparing them."""

from collections.abc import Sequence
from pathlib import Path

from clanker.console.log import log
from clanker.data.messages import Conversation
from clanker.data.options import PrepOptions
from clanker.errors import UsageError
from clanker.prep.file_scan import FileScan
from clanker.prep.formats import read_file


def read_prompt_file(name: str, text_fields: Sequence[str] | None = None) -> list[str]:
    """A prompt a record, from `text_fields`, else from `prompt`, else as prep would choose."""
    options = PrepOptions(text_field=tuple(text_fields or ())).stored()
    scan = FileScan(name, options, for_prompts=True)
    return [str(text).removesuffix("\n") for text in _prompts_in(scan)]


def read_conversation_prompts(name: str, text_fields: Sequence[str] | None) -> list[Conversation]:
    """As a drafter's source is read, but any text is a prompt too."""
    scan = FileScan(name, PrepOptions(text_field=tuple(text_fields or ()), prompts=True).stored())
    return [
        Conversation(({"role": "user", "content": each},)) if isinstance(each, str) else each
        for each in _prompts_in(scan)
    ]


def _prompts_in(scan: FileScan) -> list[str | Conversation]:
    if not (prompts := list(read_file(Path(scan.name).expanduser(), scan))):
        raise UsageError(f"{scan.name} holds no prompt.")
    log.info("Prompts from %s: %s.", scan.name, scan.choice)
    return prompts


def read_documents(spec: str, text_fields: Sequence[str] | None = None) -> list[str | Conversation]:
    """The documents of a file, folder or glob. Of a dataset's folder, its validation split."""
    from clanker.prep.mixture import Mixture  # numpy, which a laptop need not have
    from clanker.prep.preview import preview, show
    from clanker.prep.sources import open_local

    options = PrepOptions(text_field=tuple(text_fields or ())).stored()
    source, _ = open_local(str(Path(spec).expanduser()), "val", options)
    show(preview(source, "val", options)[0])
    return [each for each in Mixture([source], options) if isinstance(each, str | Conversation)]
