"""Validation during training. It never changes the weights, and its failure loses nothing."""

import time
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from clanker.console.log import log
from clanker.data.chat_encoder import chat_encoder, stop_ids_of
from clanker.data.folder import DataFolder
from clanker.data.rows import Rows
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError, summary_of
from clanker.evaluation.bound import EvalSet
from clanker.evaluation.general_text import PASSAGES, QUESTIONS
from clanker.inference.generation import Generator
from clanker.inference.options import SamplingOptions
from clanker.inference.request import Request
from clanker.model import Objective
from clanker.recipe.objectives import objective_of
from clanker.recipe.schema import Recipe, Stage
from clanker.training.engines.base import LanguageModelEngine
from clanker.training.ranks import Ranks

_SPANS = 64
_FEWEST_TOKENS = 8192
_GENERAL_TOKENS = 8192
_PROMPTS = 2
_PROMPT_TOKENS = 12
_SAMPLE_TOKENS = 32


class Validation(Protocol):
    tokens: int  # about how many it reads
    seconds: float | None  # that it last took

    def measure(self, stage: Stage) -> dict[str, Any] | None: ...
    def samples(self, stage: Stage) -> list[dict[str, str]]: ...
    def beside_parent(self, stage: Stage) -> dict[str, Any] | None: ...


class Validator:
    def __init__(
        self,
        engine: LanguageModelEngine,
        data: DataFolder,
        recipe: Recipe,
        ranks: Ranks,
        has_parent: bool = False,
    ) -> None:
        self._has_parent = has_parent
        self._engine, self._data, self._recipe, self._ranks = engine, data, recipe, ranks
        self._eval_sets: dict[Objective, EvalSet] = {}
        self.tokens = max(_SPANS * recipe.seq_len, _FEWEST_TOKENS)
        self.seconds: float | None = None

    def measure(self, stage: Stage) -> dict[str, Any] | None:
        """On all ranks together. A stage before the run's own objective has no bound to report."""
        began, eval_set = time.monotonic(), self._eval_set(stage)
        losses = self._losses(eval_set)
        self.seconds = time.monotonic() - began
        if losses is None:
            return None
        bound = eval_set.bound(losses, self._data.byte_lengths(self._tokenizer))
        values: dict[str, Any] = (
            {} if bound.causal_nll is None else {"val_causal_loss": bound.causal_nll}
        )
        if values and self._recipe.is_interim(stage.objective):
            return values
        return values | {
            "val_nelbo": bound.nelbo,
            "val_stderr": bound.stderr,
            "val_bits_per_byte": bound.bits_per_byte,
            "val_groups": [round(each, 4) for each in eval_set.group_bounds(losses)],
        }

    def beside_parent(self, stage: Stage) -> dict[str, Any] | None:
        """The scores by which a run and its parent are compared, exact where they can be.

        None for a run that has no parent, or that leaves its parent's text as it is.
        """
        if not self._has_parent or self._recipe.trains_noisy_only:
            return None
        is_exact, meta = stage.kind.has_causal_mode, self._data.meta
        stage = Stage(1.0, "causal") if is_exact else stage
        start = [] if meta.start_id is None else [meta.start_id]
        passages = ([*start, *self._tokenizer.encode(text), meta.eot_id] for text in PASSAGES)
        general = Rows.of_documents(map(np.array, passages))
        eval_sets = {
            "validation": self._eval_set(stage),
            "general": EvalSet.of(
                general, self._recipe.seq_len, _GENERAL_TOKENS, self._objective(stage)
            ),
        }
        scores: dict[str, Any] = {"is_exact": is_exact}
        for name, eval_set in eval_sets.items():
            if (losses := self._losses(eval_set)) is None:
                return None
            loss = eval_set.mean_and_stderr(eval_set.span_bounds(losses))[0]
            groups = [round(each, 4) for each in eval_set.group_bounds(losses)]
            scores[name] = {"loss": loss, "groups": groups}
        if meta.chat is not None and self._ranks.rank == 0:
            with suppress(UsageError):  # a template may refuse so plain a conversation
                encoder = chat_encoder(meta.chat, self._tokenizer)
                prompts = [encoder.prompt([{"role": "user", "content": q}]) for q in QUESTIONS]
                if answers := self._write(stage, prompts, SamplingOptions(temperature=0)):
                    pairs = zip(QUESTIONS.values(), answers, strict=True)
                    scores["questions"] = [word.lower() in text.lower() for word, text in pairs]
        return scores

    def _losses(self, eval_set: EvalSet) -> torch.Tensor | None:
        try:
            mine = self._engine.validate(eval_set.scoring.batch)
        except Exception as error:
            log.warning("Validation failed (%s). Training goes on.", summary_of(error))
            mine = np.full(len(eval_set.scoring.bound_weights), np.nan)
        losses = torch.from_numpy(self._ranks.gather(mine).sum(axis=0))
        return losses if losses.isfinite().all() else None

    def samples(self, stage: Stage) -> list[dict[str, str]]:
        """Continuations of fixed prompts from the validation text, or answers to its questions."""
        began, spans, tokenizer = time.monotonic(), self._eval_set(stage).spans, self._tokenizer
        starts = spans.lengths.cumsum() - spans.lengths
        prompts: list[list[int]] = []
        for start in [*starts[:: max(len(starts) // _PROMPTS, 1)], *starts]:
            given = int(np.argmax(spans.scored[start:]))  # of plain text, at most its start token
            ids = spans.tokens[start : start + (given if given > 1 else _PROMPT_TOKENS)].tolist()
            if ids not in prompts:
                prompts.append(ids)
            if len(prompts) == _PROMPTS:
                break
        texts = self._write(stage, prompts, SamplingOptions("ancestral", steps=_SAMPLE_TOKENS // 2))
        self.seconds = (self.seconds or 0) + time.monotonic() - began
        pairs = zip(prompts, texts, strict=False)
        return [{"prompt": tokenizer.decode(ids), "text": text} for ids, text in pairs]

    def _write(self, stage: Stage, prompts: list[list[int]], options: SamplingOptions) -> list[str]:
        """Empty if the engine cannot sample now."""
        objective, context = self._objective(stage), self._recipe.seq_len
        try:
            if (runner := self._engine.runner()) is None:
                return []
            stop_ids = stop_ids_of(self._data.meta.chat, self._tokenizer)
            generator = Generator(runner, stage.kind, objective, self._tokenizer, context)
            requests = [Request((ids, _SAMPLE_TOKENS), stop_ids) for ids in prompts]
            return [sample.text for sample in generator.run(requests, options)]
        except Exception as error:
            log.warning("Sampling failed (%s). Training goes on.", summary_of(error))
            return []

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self._data.tokenizer_file)

    def _objective(self, stage: Stage) -> Objective:
        meta = self._data.meta
        return objective_of(stage, meta.mask_id, meta.eot_id, start_id=meta.start_id)

    def _eval_set(self, stage: Stage) -> EvalSet:
        if (objective := self._objective(stage)) not in self._eval_sets:
            stream, seq_len = self._data.stream("val"), self._recipe.seq_len
            documents = stream.read(0, len(stream))
            self._eval_sets = {objective: EvalSet.of(documents, seq_len, self.tokens, objective)}
        return self._eval_sets[objective]
