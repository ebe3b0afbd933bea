"""A parent with its drafter, decoding in stock `transformers`, one request at a time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from clanker.console.log import log
from clanker.devices.kernel_choice import inference_kernels
from clanker.devices.probe import inference_device
from clanker.errors import UsageError
from clanker.export.engines import best_drafts
from clanker.inference.generation import Generation, initial_state, sampling_for
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Request
from clanker.inference.stock_decoding import decode_with_stock
from clanker.inference.text_model import TextModel
from clanker.model import Answer, Decoder, Decoding, Prefill, Sampling
from clanker.model_loading.dflash import load_assistant, transformers_objection
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.stock import load_stock


class DraftedModel(TextModel):
    """It is its own generator."""

    def __init__(self, files: ModelFiles, device: str | None = None) -> None:
        super().__init__(files)
        self.device = torch.device(inference_device(device))
        dtype = inference_kernels(self.device).dtype
        self.parent = load_stock(files, self.device, dtype)
        # Its own settings come in through `chat_defaults`, as any parent's do.
        self.parent.generation_config = type(self.parent.generation_config)()
        self.assistant = load_assistant(files, self.device, dtype, best_drafts(files) + 1)

    @cached_property
    def objection(self) -> str | None:
        """Why `transformers` cannot use a drafter with this parent."""
        return transformers_objection(self.parent)

    def generator(
        self, requests: Sequence[Request] = (), context: int | None = None
    ) -> "DraftedModel":
        if context is not None:
            raise UsageError("A drafter's parent sees the whole text, so --context does not apply.")
        return self

    def sampling(self, options: SamplingOptions) -> Sampling:
        return sampling_for(self.kind, self.device, options)

    def run(
        self,
        requests: Sequence[Request],
        options: SamplingOptions,
        watch: Callable[[Sequence[Generation]], None] | None = None,
    ) -> list[Generation]:
        sampling, assistant = self.sampling(options), None
        if sampling.strategy == "speculative" and self.objection:
            self._say_once(f"The parent decodes alone, since transformers {self.objection}.")
        elif sampling.strategy == "speculative":
            assistant = self.assistant
            assistant.config.block_size = max(sampling.block_len or best_drafts(self.files) + 1, 2)
        return [self._decode(request, options, assistant, watch) for request in requests]

    def _decode(
        self,
        request: Request,
        options: SamplingOptions,
        assistant: Any,
        watch: Callable[[Sequence[Generation]], None] | None,
    ) -> Generation:
        state = initial_state(request, options, self.tokenizer, request.length)
        generation = Generation(request, state, _revealing(state), self.tokenizer)
        prompt = state.tokens[: request.given_tokens].tolist() or [self._first_token()]
        if len(prompt) > self.files.context:
            log.warning("The prompt is longer than the parent's context, %d.", self.files.context)

        def on_pass(tokens: list[int]) -> None:
            if generation.query is not None:
                generation.advance(Answer(tokens))
            if watch is not None:
                watch([generation])

        def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.full((1,), generation.query is None, device=ids.device)

        settings: dict[str, Any] = {"stopping_criteria": [has_ended]}
        if request.healing:
            settings["begin_suppress_tokens"] = sorted(request.healing.ruled_out)
        if not (sampling := self.sampling(options)).is_greedy:
            settings |= {"do_sample": True, "temperature": float(sampling.temperature)}
            settings |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p}
        limit = request.length - request.given_tokens
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(state.generator.initial_seed())
            decode_with_stock(
                self.parent, prompt, limit, request.stop_ids, assistant, on_pass, **settings
            )
        return generation

    def _first_token(self) -> int:
        """A text with no prompt follows the end of another."""
        assert self.files.recipe and self.files.recipe.drafter
        return self.files.recipe.drafter.parent.eos_id


def _revealing(state: Decoding) -> Decoder:
    """Takes the tokens that `generate` has chosen, in place of asking a runner for them."""
    while (place := state.first_open()) is not None:
        answer = yield Prefill(np.zeros(0, np.int64), place, is_causal=True)
        for offset, token in enumerate(answer.tokens):
            state.reveal(place + offset, token)
