"""The options of prep, shared by `clanker prep`, the launchers and a recipe's [data] table."""

import dataclasses
from dataclasses import dataclass

import click

from clanker.options import COUNT, POSITIVE, Lines, flag, option

DEFAULT_SOURCE = "hf:HuggingFaceFW/fineweb-edu:sample-10BT"
LEAST_LONG_SHARE = 0.05  # of the tokens, that a long-context stage draws on
BUILTIN_SOURCE = "builtin:python"
DEFAULT_SCALE = 4.0
DEFAULT_VOCAB_SIZE = 65_536


@dataclass(frozen=True)
class PrepOptions:
    """Everything that decides a data folder's bytes. The worker count is not among them."""

    source: tuple[str, ...] | None = option(
        "Training text: a file, folder, glob, hf:org/name[:config] or builtin:python. Repeatable.",
        Lines(),
        default="FineWeb-Edu's sample-10BT; builtin:python for tiny",
        metavar="SRC",
        multiple=True,
    )
    weight: tuple[float, ...] | None = option(
        "A source's share of the text. Give one for each --source, in the same order.",
        POSITIVE,
        default="all of every source",
        multiple=True,
    )
    val_source: str | None = option(
        "Validation text.", default="held out of the training text", metavar="SRC"
    )
    scale: float | None = option(
        "The most training tokens to prepare, in billions.", POSITIVE, default="4"
    )
    vocab_size: int | None = option(
        "Entries of the tokenizer to train, special tokens included.",
        COUNT,
        default="65536; 4096 for tiny",
    )
    tokenizer: str | None = option(
        "Use this tokenizer instead of training one.", metavar="FILE_OR_HUB_ID"
    )
    tokenizer_kind: str | None = option(
        "The kind of tokenizer to train.", click.Choice(["bpe", "unigram"]), default="bpe"
    )
    text_field: str | None = option(
        "The field or column that holds the text.", default="found when it is obvious"
    )
    encoding: str | None = option("The encoding of files that are not Unicode, such as cp1252.")
    skip_bad: bool | None = flag("Skip and count malformed records instead of stopping.")

    @property
    def max_tokens(self) -> int:
        return round((self.scale or DEFAULT_SCALE) * 1e9)

    def with_defaults(
        self, source: str = DEFAULT_SOURCE, vocab_size: int = DEFAULT_VOCAB_SIZE
    ) -> "PrepOptions":
        """Fill in what was not given. A size may ask for its own source and vocabulary."""
        return dataclasses.replace(
            self,
            source=self.source or (source,),
            scale=self.scale or DEFAULT_SCALE,
            vocab_size=self.vocab_size or (None if self.tokenizer else vocab_size),
            tokenizer_kind=self.tokenizer_kind or (None if self.tokenizer else "bpe"),
        )


@dataclass(frozen=True)
class WorkerOptions:
    workers: int | None = option("Cores that tokenize.", COUNT, default="all")
