"""A model's tokenizer and chat template, and the requests that they make of text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from clanker.console.log import log
from clanker.data.chat_encoder import ChatEncoder, chat_encoder, stop_ids_of
from clanker.data.chat_format import ChatFormat
from clanker.data.template_arguments import template_arguments
from clanker.errors import UsageError
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Healing, Request
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.generation_config import sampling_in, stop_ids_in, unsupported_in
from clanker.options import flag_name


class TextModel:
    """It has no weights. A subclass loads them, for our network or for `transformers`."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.kind, self.tokenizer = files, files.stage.kind, files.load_tokenizer()
        self.chat_format = ChatFormat.beside(files.tokenizer_file)
        self.start_id = files.provenance.start_id if files.provenance else self.tokenizer.start_id
        self.start = [] if self.start_id is None else [self.start_id]  # what precedes a text
        self.generation = files.generation()
        self.template_arguments: dict[str, Any] = {}  # over those that its template has
        self._healings: dict[str, Healing] = {}
        self._said: set[str] = set()

    def continuation(
        self,
        prompt: str | Sequence[int],
        new_tokens: int,
        number: int = 0,
        stop: Sequence[str] = (),
        *,
        heal: bool = True,
        markers: bool = False,
    ) -> Request:
        """A text follows the model's start token. A prompt of ids is taken as it is.

        With `markers`, the special tokens that a text spells are read as those tokens.
        """
        if new_tokens < 1:
            raise UsageError(f"max_new_tokens must be 1 or more, not {new_tokens}.")
        if "" in stop:
            raise UsageError("A stop text must not be empty.")
        if not isinstance(prompt, str):
            return Request((list(prompt), new_tokens), self.stop_ids, tuple(stop), number)
        ids = (self.tokenizer.encode_with_markers if markers else self.tokenizer.encode)(prompt)
        ids, healing = self._healed(ids) if heal and prompt.endswith(" ") else (ids, None)
        start = [] if ids[:1] == self.start else self.start
        parts = (start + ids, new_tokens)
        return Request(parts, self.stop_ids, tuple(stop), number, healing, len(start))

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return stop_ids_of(self.chat_format, self.tokenizer).union(stop_ids_in(self.generation))

    def chat_defaults(self, options: SamplingOptions) -> SamplingOptions:
        """`options`, with the model's own sampling settings for those that are not given."""
        own = sampling_in(self.generation)
        if own := {name: value for name, value in own.items() if getattr(options, name) is None}:
            flags = (f"{flag_name(name)} {value:g}" for name, value in own.items())
            self._say_once(f"Sampling with the model's own settings: {', '.join(flags)}.")
        if unused := unsupported_in(self.generation):
            self._say_once(f"Of the model's own settings, we do not apply {', '.join(unused)}.")
        return replace(options, **own)

    def _say_once(self, message: str) -> None:
        if message not in self._said and len(self._said) < 100:
            self._said.add(message)
            log.info("%s", message)

    def set_template_arguments(self, given: Mapping[str, Any] | Iterable[str] | None) -> None:
        self.template_arguments = self.checked_arguments(given)

    def checked_arguments(self, given: Mapping[str, Any] | Iterable[str] | None) -> dict[str, Any]:
        if not (arguments := template_arguments(given)):
            return {}
        chat = self.require_chat().format
        for name, value in arguments.items():
            if not chat.mentions(name):
                self._say_once(f"The chat template never reads the argument {name[:40]}.")
            elif self.files.is_drafter and value != (chat.arguments or {}).get(name):
                self._say_once(f"The drafter was trained with another {name}, and may not help.")
        return arguments

    def answer(
        self, messages: Sequence[Any], new_tokens: int, number: int = 0, stop: Sequence[str] = ()
    ) -> Request:
        return self.continuation(self.chat_ids(messages), new_tokens, number, stop)

    def chat_ids(
        self,
        messages: Sequence[Any],
        tools: object = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The conversation in the model's template, up to where the assistant's turn begins."""
        arguments = self.template_arguments | self.checked_arguments(arguments)
        return self.require_chat().prompt(messages, tools, arguments)

    def require_chat(self) -> ChatEncoder:
        if self.chat_format is None:
            raise UsageError(
                f"{self.files.name} has no chat template, so it can only continue text. Train on "
                "conversations, or start from a model that has one."
            )
        return chat_encoder(self.chat_format, self.tokenizer)

    def _healed(self, ids: list[int]) -> tuple[list[int], Healing | None]:
        """Token healing: trailing spaces are left to the next token, which begins with them."""
        decode = self.tokenizer.decode
        spaces = decode(ids)[len(decode(ids[:-1])) :]
        if not spaces or spaces.strip(" "):
            return ids, None
        if spaces not in self._healings:
            spellings = enumerate(self.spellings)
            others = frozenset(id_ for id_, text in spellings if not text.startswith(spaces))
            self._healings[spaces] = Healing(spaces, others)
        return ids[:-1], self._healings[spaces]

    @cached_property
    def text_start(self) -> Healing | None:
        """Keeps a text from beginning with a space, unless this tokenizer gives every text one."""
        spaced = frozenset(id_ for id_, text in enumerate(self.spellings) if text.startswith(" "))
        return None if self.tokenizer.encode("a")[0] in spaced else Healing("", spaced)

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's text after another's, since some decoders drop a text's first space."""
        word, decode = self.tokenizer.encode("a"), self.tokenizer.decode
        skipped = len(decode(word))
        return [decode([*word, id_])[skipped:] for id_ in range(self.tokenizer.vocab_size)]
