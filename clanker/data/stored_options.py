"""Prep's options as meta.json, prep.json and a recipe's [data] table store them.

This is a file format. A new flag changes nothing here until a field, with a default, is added.
"""

from dataclasses import dataclass

DEFAULT_SCALE = 4.0
CURRENT_RULES = 3


def token_bytes(vocab_size: int) -> int:
    """The width of an id in a shard."""
    return 2 if vocab_size <= 2**16 else 4


@dataclass(frozen=True)
class StoredOptions:
    """Everything that decides a data folder's bytes. The worker count is not among them."""

    source: tuple[str, ...] | None = None
    weight: tuple[float, ...] | None = None
    val_source: str | None = None
    scale: float | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None
    tokenizer_kind: str | None = None
    text_field: str | tuple[str, ...] | None = None  # a list only for several
    encoding: str | None = None
    skip_bad: bool | None = None
    split_on: str | None = None
    suffix: tuple[str, ...] | None = None
    template_arg: tuple[str, ...] | None = None  # each as NAME=JSON, in order of name
    prompts: bool | None = None  # for a drafter: conversations end where an answer would begin
    keep_answers: bool | None = None  # unless they have one
    # The version of the rules that choose the files, the fields and the validation text. A run
    # rebuilds its tokens by the rules that made them. Version 0.1 of clanker stored none.
    rules: int | None = None

    @property
    def uses_legacy_rules(self) -> bool:
        return self.rules is None

    @property
    def uses_start_token(self) -> bool:
        """Whether a document begins with its tokenizer's start token, where there is one."""
        return (self.rules or 0) >= 3

    @property
    def reads_every_field(self) -> bool:
        """Whether tools, reasoning and weights are read, and each turn is scored as written."""
        return (self.rules or 0) >= 3

    @property
    def drops_answers(self) -> bool:
        return bool(self.prompts and not self.keep_answers)

    @property
    def text_fields(self) -> tuple[str, ...]:
        if isinstance(self.text_field, str):
            return (self.text_field,) if self.text_field else ()
        return self.text_field or ()

    @property
    def separator(self) -> str | None:
        r"""`split_on`, in which a typed \n or \t stands for a newline or a tab."""
        if not self.split_on:
            return None
        return self.split_on.replace("\r\n", "\n").replace("\\n", "\n").replace("\\t", "\t")

    @property
    def max_tokens(self) -> int:
        return round((self.scale or DEFAULT_SCALE) * 1e9)
