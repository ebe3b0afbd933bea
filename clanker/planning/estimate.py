"""Estimates for a recipe on a machine, from counted work and an assumed or a measured speed."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property

from clanker.devices.gpu_specs import Card
from clanker.errors import UsageError
from clanker.planning.measured import MeasuredSpeed
from clanker.recipe.budget import Budget
from clanker.recipe.flops import state_bytes, step_flops
from clanker.recipe.memory import Memory, MicroBatching
from clanker.recipe.schema import Recipe, Stage

ASSUMED_MFU = 0.40
MOST_PASSES = 4  # after which a next-token loss gains little (Muennighoff et al., 2023)
SESSION_OVERHEAD_HOURS = 0.15  # start-up, compilation, validations, the last save and upload
SHORTEST_STEP_SECONDS = 0.02  # assumed: a GPU waits this long for its kernels to be launched
_OVERFITTING_MARGIN = 1.1  # so that a budget which was rounded up does not count as too long
_DATA_MARGIN = 2  # for a run that is faster than its estimate, or whose budget is raised
_MIN_PREPARED_TOKENS = 100_000_000  # quick to prepare, and plenty for a tokenizer
_WEB_SPAN = 2500  # an assumed token-weighted mean length of web documents, within 8k rows


@dataclass(frozen=True)
class Machine:
    card: Card
    count: int = 1
    own_price: float | None = None

    @property
    def dollars_per_hour(self) -> float:
        return self.own_price or self.card.dollars_per_hour * self.count

    def __str__(self) -> str:
        return f"{self.count} x {self.card.name}"


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    vocab_size: int
    budget: Budget
    machine: Machine
    train_tokens: int
    measured: MeasuredSpeed | None = None
    parent: str | None = None
    is_prepared: bool = True  # whether the `train_tokens` are on disk already

    @property
    def parameters(self) -> int:
        return self.recipe.model.parameters(self.vocab_size)

    @property
    def checkpoint_bytes(self) -> int:
        return state_bytes(self.recipe, self.vocab_size)

    @property
    def _memory(self) -> Memory:
        """As the trainer counts it. In fp16 the residual stream stays in fp32."""
        in_bf16 = self.recipe.narrow_residual and self.machine.card.has_bf16
        return Memory(replace(self.recipe, narrow_residual=in_bf16), self.vocab_size)

    def fit(self, stage: Stage) -> MicroBatching | None:
        shape = self.recipe.step_shape(stage)
        rows = math.ceil(shape.rows / self.machine.count)
        return self._memory.fit(rows, shape.row_len, self.machine.card.memory_gib * 2**30)

    def peak_bytes(self, stage: Stage) -> float:
        fit = self.fit(stage) or MicroBatching(1, recompute=True)
        tokens = fit.rows * self.recipe.step_shape(stage).row_len
        return self._memory.peak_bytes(tokens, fit.recompute)

    @property
    def fits(self) -> bool:
        return all(map(self.fit, self.recipe.stages))

    def tokens_per_second(self, stage: Stage) -> float:
        """A stage that was not measured is taken to differ from its estimate as the others do."""
        known = self.measured.tokens_per_second if self.measured else {}
        ratios = [speed / self._estimated_speed(each) for each, speed in known.items()]
        return known.get(stage) or self._estimated_speed(stage) * statistics.median(ratios or [1])

    def _estimated_speed(self, stage: Stage) -> float:
        return min(self._speed_by_flops(stage), self._speed_by_launches(stage))

    def _speed_by_launches(self, stage: Stage) -> float:
        return self.recipe.step_shape(stage).tokens / SHORTEST_STEP_SECONDS

    def _speed_by_flops(self, stage: Stage) -> float:
        shape = self.recipe.step_shape(stage)
        span: float = min(shape.span, _WEB_SPAN)
        if shape.row_len > self.recipe.seq_len:  # every other step is on long documents
            span = (span + shape.span) / 2
        flops = step_flops(self.recipe, self.vocab_size, *stage.kind.work(stage, span))
        if (self.fit(stage) or MicroBatching(1, recompute=True)).recompute:
            flops *= 4 / 3
        busy_gpus = shape.rows / math.ceil(shape.rows / self.machine.count)
        return ASSUMED_MFU * self.machine.card.peak_tflops * 1e12 * busy_gpus / flops

    @property
    def has_small_steps(self) -> bool:
        """Whether launching kernels, and not arithmetic, is what limits some stage."""
        stages = self.recipe.stages
        return any(self._speed_by_launches(each) <= self._speed_by_flops(each) for each in stages)

    @property
    def _training_budget(self) -> float:
        return self.budget.over(self.train_tokens).total

    @property
    def data_tokens(self) -> float:
        """All that there is to train on."""
        return self.train_tokens

    @cached_property
    def stage_tokens(self) -> list[float]:
        tokens, start = [], 0.0
        for stage in self.recipe.stages:
            per_unit = {
                "hours": 3600 * self.tokens_per_second(stage),
                "steps": self.recipe.step_shape(stage).tokens,
                "tokens": 1,
            }
            tokens.append(
                (stage.until - start) * self._training_budget * per_unit[self.budget.unit]
            )
            start = stage.until
        return tokens

    @property
    def tokens(self) -> float:
        return sum(self.stage_tokens)

    @property
    def hours(self) -> float:
        pairs = zip(self.recipe.stages, self.stage_tokens, strict=True)
        return sum(tokens / self.tokens_per_second(stage) for stage, tokens in pairs) / 3600

    @property
    def tokens_to_prepare(self) -> int:
        """Preparing text that the run will never read costs time and disk."""
        enough = max(round(float(f"{_DATA_MARGIN * self.tokens:.2g}")), _MIN_PREPARED_TOKENS)
        return self.train_tokens if self.is_prepared else min(self.train_tokens, enough)

    @property
    def passes(self) -> float:
        return self.tokens / self.train_tokens

    @property
    def useful_passes(self) -> float:
        """About how many passes there are before the model overfits.

        Diffusion bears many more than a next-token loss. Quokka (Ni et al., 2025) gives the
        exponents, and 1,100 passes for 10B parameters on 1T tokens.
        """
        if self.parent or self.recipe.stages[-1].kind.has_causal_mode:
            return MOST_PASSES
        passes = 1100 * (self.train_tokens / 1e12) ** 0.39 / (self.parameters / 1e10) ** 0.55
        return max(passes, MOST_PASSES)

    @property
    def overfits(self) -> bool:
        return self.passes > _OVERFITTING_MARGIN * self.useful_passes

    @property
    def predicted_loss(self) -> float | None:
        """Quokka's fit, good only for ranking sizes that train from scratch.

        Each further pass counts for less, as in Muennighoff et al. (2023).
        """
        if self.parent:
            return None
        limit, repeats = self.useful_passes - 1, max(self.passes - 1, 0)
        passes = min(self.passes, 1) - limit * math.expm1(-repeats / limit)
        tokens = passes * self.train_tokens
        return 2.413 + 798.6 / self.parameters**0.379 + 4604.9 / tokens**0.378

    def cut_to(self, most_tokens: float) -> "Plan":
        """With a budget that ends after about that many tokens, unless it ends sooner."""
        if self.tokens <= most_tokens:
            return self
        hours = float(f"{self.hours * most_tokens / self.tokens:.2g}")
        return replace(self, budget=Budget("hours", hours)) if hours < 0.9 * self.hours else self

    def sessions(self, session_hours: float, progress: float = 0.0) -> int:
        return math.ceil(self.hours * (1 - progress) / training_hours(session_hours) - 1e-9)

    def dollars(self, session_hours: float) -> float:
        overhead = self.sessions(session_hours) * (session_hours - training_hours(session_hours))
        return (self.hours + overhead) * self.machine.dollars_per_hour


def training_hours(session_hours: float) -> float:
    """What a session leaves for steps."""
    return max(session_hours - SESSION_OVERHEAD_HOURS, session_hours / 2)


def budget_for(dollars: float, machine: Machine, session_hours: float) -> Budget:
    """The hours of steps that this money buys, after each session's start and end."""
    sessions, rest = divmod(dollars / machine.dollars_per_hour, session_hours)
    per_session = training_hours(session_hours)
    hours = sessions * per_session + max(rest - (session_hours - per_session), 0)
    if hours < 0.01:
        raise UsageError(
            f"${dollars:,.2f} does not pay for starting a session on {machine}, which costs "
            f"${machine.dollars_per_hour:.2f} an hour."
        )
    return Budget("hours", math.floor(hours * 100 + 1e-6) / 100)
