"""`clanker inspect`."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import printable
from clanker.options import COUNT, option
from clanker.serialization.tables import Table

if TYPE_CHECKING:
    from clanker.data.rows import Rows
    from clanker.data.tokenizer import Tokenizer

_SHOWN_DOCUMENTS = 3
_SHOWN_TOKENS = 200


@dataclass(frozen=True)
class InspectOptions:
    split: str | None = option("Which split.", click.Choice(["train", "val"]), if_unset="both")
    limit: int | None = option(
        "Documents of each split.", COUNT, if_unset=f"{_SHOWN_DOCUMENTS}; all with --json"
    )


@command_of(
    InspectOptions, OutputOptions, arguments="DATA", example="clanker inspect data/books --json"
)
def command(data: str, options: InspectOptions, output: OutputOptions) -> None:
    """Show the documents of a data folder as the model will read them."""
    from clanker.data.folder import DataFolder
    from clanker.data.tokenizer import Tokenizer
    from clanker.prep.preview import describe_source, stored_previews
    from clanker.prep.summary import describe

    folder = DataFolder.open(Path(data))
    folder.verify()
    tokenizer = Tokenizer.load(folder.tokenizer_file)
    if not output.json:
        sources = map(describe_source, stored_previews(folder.meta.summary))
        print(printable("\n".join([*sources, describe(folder)])))
    limit = options.limit or (None if output.json else _SHOWN_DOCUMENTS)
    for split in ("train", "val"):
        if options.split not in (None, split):
            continue
        for document in itertools.islice(folder.stream(split).scored_documents(), limit):
            if output.json:
                print_json({"split": split, **_as_table(document, tokenizer)})
            else:
                print(printable(f"\n--- {split}, {_in_words(document, tokenizer)}"))


def _spans(document: "Rows", tokenizer: "Tokenizer", stop: int) -> list[tuple[bool, str]]:
    """The first `stop` tokens as stretches of text, each after whether it is scored."""
    pairs = zip(document.scored[:stop].tolist(), document.tokens[:stop].tolist(), strict=True)
    return [
        (scored, tokenizer.decode([id_ for _, id_ in run]))
        for scored, run in itertools.groupby(pairs, key=lambda pair: pair[0])
    ]


def _as_table(document: "Rows", tokenizer: "Tokenizer") -> Table:
    table = {"tokens": len(document.tokens), "text": tokenizer.decode(document.tokens[:-1])}
    if not document.scored.all():
        answers = [text for scored, text in _spans(document, tokenizer, -1) if scored]
        table |= {"scored_tokens": int(document.scored.sum()), "scored": answers}
    return table


def _in_words(document: "Rows", tokenizer: "Tokenizer") -> str:
    count = len(document.tokens)
    if document.scored.all():
        shown, about = _SHOWN_TOKENS, ""
        text = tokenizer.decode(document.tokens[:shown])
    else:
        shown = int(document.scored.argmax()) + _SHOWN_TOKENS
        about = f", of which the {int(document.scored.sum()):,} within ⟦ ⟧ are scored"
        spans = _spans(document, tokenizer, shown)
        text = "".join(f"⟦{text}⟧" if scored else text for scored, text in spans)
    return f"{count:,} tokens{about} ---\n{text}{' [...]' if count > shown else ''}"
