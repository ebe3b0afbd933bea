"""A model on a device, with its tokenizer, and the requests that text makes of it."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from clanker.console.log import log
from clanker.data.chat_encoder import ChatEncoder, chat_encoder, stop_ids_of
from clanker.data.chat_format import ChatFormat
from clanker.devices.decoding_check import checked_runner
from clanker.devices.kernel_choice import inference_kernels
from clanker.devices.probe import inference_device
from clanker.errors import UsageError
from clanker.inference.generation import Generator, Healing, Request
from clanker.inference.options import SamplingOptions
from clanker.model import Batch, Network, Runner, Spans, is_adapter_weight
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.generation_config import sampling_in, stop_ids_in, unsupported_in
from clanker.model_loading.loading import load_adapter, load_weights, network_config
from clanker.options import flag_name
from clanker.recipe.objectives import objective_of

GAP = re.compile(r"<\|mask(?::([1-9]\d{0,5}))?\|>")


class LoadedModel:
    def __init__(
        self, files: ModelFiles, device: str | None = None, compiled: bool | None = None
    ) -> None:
        """`compiled` is for decoding, and by default is on for a GPU."""
        place = torch.device(inference_device(device))
        self.files, self.kind, self.tokenizer = files, files.stage.kind, files.load_tokenizer()
        self.chat_format = ChatFormat.beside(files.tokenizer_file)
        tokenizer = self.tokenizer
        config = network_config(files.shape, tokenizer.vocab_size, tokenizer.mask_id, files.recipe)
        self.kernels, self._compiled = inference_kernels(place), compiled
        self.network = Network.empty(config, place, self.kernels.dtype).requires_grad_(False)
        load_weights(self.network, files)
        load_adapter(self.network, files)
        for name, weight in self.network.layers.named_parameters():
            if is_adapter_weight(name):  # once, rather than in every pass
                weight.data = weight.data.to(self.kernels.dtype)
        learns_edges = bool(files.recipe and files.recipe.learns_edges)
        self.start_id = files.provenance.start_id if files.provenance else tokenizer.start_id
        self.start = [] if self.start_id is None else [self.start_id]  # what precedes a text
        self.generation = files.generation()
        self.objective = objective_of(
            files.stage, tokenizer.mask_id, tokenizer.eot_id, learns_edges, self.start_id
        )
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
    ) -> Request:
        """A text follows the model's start token. A prompt of ids is taken as it is."""
        if new_tokens < 1:
            raise UsageError(f"max_new_tokens must be 1 or more, not {new_tokens}.")
        if "" in stop:
            raise UsageError("A stop text must not be empty.")
        if not isinstance(prompt, str):
            return Request((list(prompt), new_tokens), self.stop_ids, tuple(stop), number)
        ids, healing = self._healed(prompt) if heal else (self.tokenizer.encode(prompt), None)
        parts = (self.start + ids, new_tokens)
        return Request(parts, self.stop_ids, tuple(stop), number, healing, len(self.start))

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
        if message not in self._said:
            self._said.add(message)
            log.info("%s", message)

    def answer(
        self, messages: Sequence[Any], new_tokens: int, number: int = 0, stop: Sequence[str] = ()
    ) -> Request:
        return self.continuation(self.chat_ids(messages), new_tokens, number, stop)

    def chat_ids(self, messages: Sequence[Any]) -> list[int]:
        """The conversation in the model's template, up to where the assistant's turn begins."""
        return self.require_chat().encode(messages, add_generation_prompt=True)[0]

    def require_chat(self) -> ChatEncoder:
        if self.chat_format is None:
            raise UsageError(
                f"{self.files.name} has no chat template, so it can only continue text. Train on "
                "conversations, or start from a model that has one."
            )
        return chat_encoder(self.chat_format, self.tokenizer)

    def template(self, text: str, number: int = 0) -> Request:
        pieces = GAP.split(text)
        if len(pieces) == 1:
            raise UsageError("The text has no gap. Mark one as <|mask:8|>, for eight tokens.")
        parts: list[list[int] | int] = [self.start]
        for before, length in zip(pieces[::2], pieces[1::2], strict=False):
            # A trailing space is left to the gap's first token.
            parts += [self.tokenizer.encode(before.removesuffix(" ")), int(length or 1)]
        return Request(
            [*parts, self.tokenizer.encode(pieces[-1])], number=number, hidden=len(self.start)
        )

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """[len(ids), vocab_size], on the host."""
        tokens = torch.tensor(self.checked_ids(ids))
        spans = Spans.of([len(tokens)], causal=self.kind.has_causal_mode)
        batch = Batch(tokens, spans, torch.arange(len(tokens)), tokens, torch.zeros(len(tokens)))
        return self.logits_of(batch).cpu()

    @torch.no_grad()
    def logits_of(self, batch: Batch) -> torch.Tensor:
        """At the batch's scored positions."""
        states = self.network.scored_states(batch.to(self.network.head.device), self.kernels)
        return self.network.logits(states, self.kernels)

    def checked_ids(self, ids: Sequence[int]) -> list[int]:
        size = self.tokenizer.vocab_size
        try:
            numbers = [operator.index(id_) for id_ in ids]
        except TypeError:
            numbers = []
        if not numbers or not all(0 <= number < size for number in numbers):
            raise UsageError(f"Token ids must be a list of whole numbers from 0 to {size - 1}.")
        return numbers

    def generator(self, requests: Sequence[Request] = (), context: int | None = None) -> Generator:
        """By default the network sees no more at once than it was trained for."""
        files = self.files
        files.warn_if_interim()
        if context is not None:
            self.warn_if_beyond(context)
        elif max((request.length for request in requests), default=0) > files.window:
            log.warning("The model sees %d tokens of the text at a time.", files.window)
        else:
            self.warn_if_beyond(max((request.given_tokens for request in requests), default=0))
        context = context or files.window
        return Generator(self.runner, self.kind, self.objective, self.tokenizer, context)

    @cached_property
    def runner(self) -> Runner:
        """Made when text is first generated, since on a GPU that compiles and checks its pass."""
        return checked_runner(self.network, self.kernels, self._compiled)

    def warn_if_beyond(self, length: int) -> None:
        reach = self.files.provenance.reach if self.files.provenance else None
        if length > (reach or self.files.context):
            measured = f", and measured to reach {reach:,}" if reach else ""
            log.warning(
                "A context of %s is longer than this model was trained for: %s tokens%s.",
                *(f"{length:,}", f"{self.files.context:,}", measured),
            )

    def _healed(self, prompt: str) -> tuple[list[int], Healing | None]:
        """Token healing: trailing spaces are left to the next token, which begins with them."""
        ids, decode = self.tokenizer.encode(prompt), self.tokenizer.decode
        if not prompt.endswith(" ") or not ids:
            return ids, None
        spaces = decode(ids)[len(decode(ids[:-1])) :]
        if not spaces or spaces.strip(" "):
            return ids, None
        if spaces not in self._healings:
            spellings = enumerate(self._spellings)
            others = frozenset(id_ for id_, text in spellings if not text.startswith(spaces))
            self._healings[spaces] = Healing(spaces, others)
        return ids[:-1], self._healings[spaces]

    @cached_property
    def _spellings(self) -> list[str]:
        """Each token's text after another's, since some decoders drop a text's first space."""
        word, decode = self.tokenizer.encode("a"), self.tokenizer.decode
        skipped = len(decode(word))
        return [decode([*word, id_])[skipped:] for id_ in range(self.tokenizer.vocab_size)]
