"""A model for EleutherAI's lm-evaluation-harness."""

import json
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs

from clanker.data.rows import Rows
from clanker.evaluation.bound import eval_set_for
from clanker.evaluation.continuations import score_answers
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Request

_ROLLING_DRAWS = 16


class _Conversation(str):
    """Messages that pass through the harness as a prompt, so that their text is never parsed."""

    messages: list[dict[str, str]]
    answer_start: str  # what the task has the assistant begin with


class DiffusionLM(LM):
    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.model = model

    @property
    def tokenizer_name(self) -> str:
        return self.model.files.name

    def chat_template(self, chat_template: bool | str = False) -> str:
        return self.model.require_chat().format.template

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        prompt = _Conversation(json.dumps(chat_history))
        prompt.messages = chat_history if add_generation_prompt else chat_history[:-1]
        prompt.answer_start = "" if add_generation_prompt else chat_history[-1]["content"]
        return prompt

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs, encode = [], self.model.tokenizer.encode
        for context, answer in (request.args for request in requests):
            if isinstance(context, _Conversation):
                ids = self._chat_ids(context), encode(answer)
            else:  # a trailing space is left to the answer's first token
                stripped = context.rstrip(" ")
                ids = self.model.start + encode(stripped), encode(context[len(stripped) :] + answer)
            pairs.append(ids)
        return score_answers(self.model, pairs)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        encoded = (self.model.tokenizer.encode(request.args[0]) for request in requests)
        return [self._document_log_likelihood(ids) if ids else 0.0 for ids in encoded]

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Requests with the same settings are decoded together."""
        groups: dict[SamplingOptions, dict[int, Request]] = {}
        for index, (prompt, asked) in enumerate(request.args for request in requests):
            settings = normalize_gen_kwargs(asked, DEFAULT_MAX_GEN_TOKS)
            options = SamplingOptions(
                strategy=None if self.model.kind.has_causal_mode else "confidence",
                temperature=settings.get("temperature", 1.0) if settings["do_sample"] else 0,
                top_k=settings.get("top_k") or None,
                top_p=settings.get("top_p") or 1.0,
            )
            shown = self._chat_ids(prompt) if isinstance(prompt, _Conversation) else prompt
            stop = [text for text in settings["until"] if text]
            request = self.model.continuation(shown, settings["max_gen_toks"], index, stop)
            groups.setdefault(options, {})[index] = request
        texts: dict[int, str] = {}
        for options, group in groups.items():
            generations = self.model.generator().run(list(group.values()), options)
            texts |= {index: each.text for index, each in zip(group, generations, strict=True)}
        return [texts[index] for index in range(len(requests))]

    def _chat_ids(self, prompt: _Conversation) -> list[int]:
        return self.model.chat_ids(prompt.messages) + self.model.tokenizer.encode(
            prompt.answer_start
        )

    def _document_log_likelihood(self, ids: list[int]) -> float:
        model, rows = self.model, Rows.of_documents([np.array(self.model.start + ids)])
        draws = 1 if model.kind.has_causal_mode else _ROLLING_DRAWS
        eval_set = eval_set_for(model, rows, None, draws * len(rows.tokens))
        losses = eval_set.losses(model.network, model.kernels)
        bound = eval_set.bound(losses, np.ones(model.tokenizer.vocab_size))
        return -len(ids) * (bound.nelbo if bound.causal_nll is None else bound.causal_nll)
