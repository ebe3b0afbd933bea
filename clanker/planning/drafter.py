"""Estimates for a drafter's run, in which the parent first answers prompts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from clanker.planning.estimate import Plan
from clanker.recipe.memory import USABLE_SHARE, DrafterMemory
from clanker.recipe.schema import DrafterSettings, Recipe

# All four are assumed.
PASS_SECONDS = 0.04  # of stock `transformers`, for one token of each prompt in a batch
_PROMPT_TOKENS, _ANSWER_TOKENS = 100, 400
_BUSY_SHARE = 0.5  # of a batch's rows, since the longest answer keeps it going
_EPOCHS = 6  # DFlash's, with a block at every token
_SMALL_PARENT = 1e9
_FEWEST_PREPARED_TOKENS = 5_000_000


def plan_of(recipe: Recipe, *arguments: Any, **fields: Any) -> Plan:
    return (DraftPlan if recipe.drafter else Plan)(recipe, *arguments, **fields)


def small_gain_warning(recipe: Recipe, on_cpu: bool) -> str | None:
    if recipe.drafter is None:
        return None
    causes = []
    if on_cpu:
        causes.append("on a CPU, checking several tokens costs more than writing one")
    if recipe.drafter.parent.active_parameters < _SMALL_PARENT:
        causes.append("a parent under about 1B is hardly slower than its drafter")
    if not causes:
        return None
    return (
        f"A drafter may gain nothing here: {', and '.join(causes)}. --smoke says how many tokens a "
        "pass would break even on a machine."
    )


@dataclass(frozen=True)
class DraftPlan(Plan):
    """`train_tokens` counts the prompts alone."""

    @property
    def _settings(self) -> DrafterSettings:
        assert self.recipe.drafter is not None
        return self.recipe.drafter

    @property
    def parameters(self) -> int:
        return self.recipe.trainable_parameters(self.vocab_size)

    @property
    def _memory(self) -> DrafterMemory:
        return DrafterMemory(self.recipe, self.vocab_size)

    @property
    def _growth(self) -> float:
        """A prompt with its answer, over the prompt."""
        return 1 + min(_ANSWER_TOKENS, self._settings.answer_tokens) / _PROMPT_TOKENS

    @property
    def data_tokens(self) -> float:
        return self._growth * self.train_tokens

    @property
    def answering_speed(self) -> float:
        """The tokens that the parent writes in a second."""
        room = USABLE_SHARE * self.machine.card.memory_gib * 2**30 - self._memory.resident()
        row_tokens = _PROMPT_TOKENS + self._settings.answer_tokens
        fitting = room / _BUSY_SHARE / (2 * self._settings.parent.cache_numbers * row_tokens)
        rows = min(max(fitting, 1) * self.machine.count, self._settings.answer_batch)
        return _BUSY_SHARE * rows / PASS_SECONDS

    @property
    def _data_per_hour(self) -> float:
        return 3600 * self.answering_speed * self._growth / (self._growth - 1)

    @cached_property
    def answered_tokens(self) -> float:
        """Of the prompts that are answered, with their answers."""
        settings, total = self._settings, self.budget.total
        if self.budget.unit == "hours":
            return min(settings.answer_share * total * self._data_per_hour, self.data_tokens)
        return min(self.tokens / settings.answer_passes, self.data_tokens)

    @property
    def answering_hours(self) -> float:
        return self.answered_tokens / self._data_per_hour

    @property
    def _training_budget(self) -> float:
        return self.budget.total - (self.answering_hours if self.budget.unit == "hours" else 0)

    @property
    def hours(self) -> float:
        return super().hours + self.answering_hours

    @property
    def passes(self) -> float:
        return self.tokens / self.answered_tokens

    @property
    def useful_passes(self) -> float:
        return _EPOCHS / (self.recipe.stages[-1].anchor_share or 1)

    @property
    def tokens_to_prepare(self) -> int:
        enough = round(float(f"{3 * self.answered_tokens / self._growth:.2g}"))
        enough = max(enough, _FEWEST_PREPARED_TOKENS)
        return self.train_tokens if self.is_prepared else min(self.train_tokens, enough)
