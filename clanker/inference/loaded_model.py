"""A model in our own network, on a device."""

import operator
from collections.abc import Sequence
from functools import cached_property

import torch

from clanker.console.log import log
from clanker.devices.decoding_check import checked_runner
from clanker.devices.kernel_choice import inference_kernels
from clanker.devices.probe import inference_device
from clanker.errors import UsageError
from clanker.inference.generation import Generator
from clanker.inference.request import Request
from clanker.inference.text_model import TextModel
from clanker.model import Batch, Network, Runner, Spans, is_adapter_weight
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.loading import load_adapter, load_weights, network_config
from clanker.recipe.objectives import NO_LANGUAGE_MODEL, objective_of


class LoadedModel(TextModel):
    def __init__(
        self, files: ModelFiles, device: str | None = None, compiled: bool | None = None
    ) -> None:
        """`compiled` is for decoding, and by default is on for a GPU."""
        if files.is_drafter:
            raise UsageError(NO_LANGUAGE_MODEL)
        place = self.device = torch.device(inference_device(device))
        super().__init__(files)
        tokenizer = self.tokenizer
        # A LoRA is merged as it is loaded, so it costs no time.
        adapted = files.recipe if files.recipe and files.recipe.trains_noisy_only else None
        config = network_config(files.shape, tokenizer.vocab_size, tokenizer.mask_id, adapted)
        self.kernels, self._compiled = inference_kernels(place), compiled
        self.network = Network.empty(config, place, self.kernels.dtype).requires_grad_(False)
        load_weights(self.network, files)
        if adapted:
            load_adapter(self.network, files)
        for name, weight in self.network.layers.named_parameters():
            if is_adapter_weight(name):  # once, rather than in every pass
                weight.data = weight.data.to(self.kernels.dtype)
        learns_edges = bool(files.recipe and files.recipe.learns_edges)
        self.objective = objective_of(
            files.stage, tokenizer.mask_id, tokenizer.eot_id, learns_edges, self.start_id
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
