"""The flags of prep, shared by `clanker prep` and the launchers."""

import dataclasses
from dataclasses import dataclass

import click

from clanker.data.stored_options import CURRENT_RULES, DEFAULT_SCALE, StoredOptions
from clanker.data.template_arguments import as_flags, template_arg_option
from clanker.options import COUNT, POSITIVE, Lines, flag, option
from clanker.sizes import DEFAULT_SIZE, SIZES

DEFAULT_SOURCE = "hf:HuggingFaceFW/fineweb-edu:sample-10BT"
DRAFT_SOURCE = "hf:mlabonne/open-perfectblend"  # chat, mathematics and code, under Apache-2.0
DRAFT_SCALE = 0.05  # of its prompts, some hundreds of thousands
MIN_LONG_SHARE = 0.05  # of the tokens, that a long-context stage draws on
BUILTIN_SOURCE = "builtin:python"
DEFAULT_VOCAB_SIZE = SIZES[DEFAULT_SIZE].vocab_size


@dataclass(frozen=True)
class PrepOptions:
    HEADING = "Data"

    source: tuple[str, ...] | None = option(
        "Training text: a file, folder, glob, hf:org/name[:config] or builtin:python. Repeatable.",
        Lines(),
        if_unset="FineWeb-Edu's sample-10BT; builtin:python for tiny",
        metavar="SRC",
        multiple=True,
    )
    weight: tuple[float, ...] | None = option(
        "A source's share of the text. Give one for each --source, in the same order.",
        POSITIVE,
        if_unset="all of every source",
        multiple=True,
    )
    val_source: str | None = option(
        "Validation text.", if_unset="held out of the training text", metavar="SRC"
    )
    scale: float | None = option(
        "Maximum training tokens to prepare, in billions.", POSITIVE, if_unset=f"{DEFAULT_SCALE:g}"
    )
    vocab_size: int | None = option(
        "Vocabulary size of the tokenizer to train, special tokens included.",
        COUNT,
        if_unset=f"{DEFAULT_VOCAB_SIZE}; {SIZES['tiny'].vocab_size} for tiny",
    )
    tokenizer: str | None = option(
        "Use this tokenizer instead of training one.", metavar="FILE_OR_HUB_ID"
    )
    tokenizer_kind: str | None = option(
        "The kind of tokenizer to train.", click.Choice(["bpe", "unigram"]), if_unset="bpe"
    )
    text_field: tuple[str, ...] | None = option(
        "The field that holds the text, or a column's number. Repeat it to join several.",
        Lines(),
        if_unset="found when it is obvious",
        metavar="FIELD",
        multiple=True,
    )
    split_on: str | None = option(
        "What separates the documents within a plain text file.", if_unset="a file is a document"
    )
    suffix: tuple[str, ...] | None = option(
        "Of a folder, read only the files with this suffix, such as .py. Repeatable.",
        Lines(),
        if_unset="text, JSON, CSV, Parquet and Arrow",
        multiple=True,
    )
    encoding: str | None = option("The encoding of files that are not Unicode, such as cp1252.")
    skip_bad: bool | None = flag("Skip and count malformed records instead of stopping.")
    template_arg: tuple[str, ...] | None = template_arg_option()
    prompts: bool | None = flag(
        "Make prompts for a drafter's parent to answer. A launcher does so for --recipe draft."
    )
    keep_answers: bool | None = flag(
        "Train a drafter on the answers that the source has, since its parent wrote them."
    )

    @classmethod
    def of(cls, stored: StoredOptions) -> "PrepOptions":
        """The flags that would ask for `stored`."""
        values = {field.name: getattr(stored, field.name) for field in dataclasses.fields(cls)}
        values["text_field"] = stored.text_fields or None
        return cls(**values)

    def stored(self) -> StoredOptions:
        """These flags as they are stored for new data, without defaults."""
        fields = tuple(filter(None, self.text_field or ()))
        suffixes = {"." + suffix.lower().lstrip("*.") for suffix in self.suffix or ()}
        return dataclasses.replace(
            StoredOptions(**dataclasses.asdict(self)),
            text_field=fields[0] if len(fields) == 1 else fields or None,
            suffix=tuple(sorted(suffixes)) or None,
            template_arg=as_flags(self.template_arg) or None,
            rules=CURRENT_RULES,
        )

    def with_defaults(
        self, source: str = DEFAULT_SOURCE, vocab_size: int = DEFAULT_VOCAB_SIZE
    ) -> StoredOptions:
        """Fill in what was not given. A size may ask for its own source and vocabulary."""
        return dataclasses.replace(
            self.stored(),
            source=self.source or (source,),
            scale=self.scale or DEFAULT_SCALE,
            vocab_size=self.vocab_size or (None if self.tokenizer else vocab_size),
            tokenizer_kind=self.tokenizer_kind or (None if self.tokenizer else "bpe"),
        )


@dataclass(frozen=True)
class WorkerOptions:
    HEADING = "Data"

    workers: int | None = option("CPU cores to tokenize on.", COUNT, if_unset="all")
