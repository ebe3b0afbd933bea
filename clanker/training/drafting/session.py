"""A drafter's loop. In its first steps the parent answers prompts, and the others train on those.

Answering is saved, stopped and resumed as training is. The schedule begins when it has ended.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from clanker.console.log import counted, log
from clanker.data.answers import AnsweredStream, Prompts
from clanker.data.chat_encoder import stop_ids_of
from clanker.data.folder import DataFolder
from clanker.data.rows import Rows
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.inference.stock_answers import Abandoned, Answerer
from clanker.model import Batch
from clanker.model_loading.stock import stop_ids_of_stock
from clanker.recipe.budget import BudgetSchedule
from clanker.recipe.schema import Recipe, Stage
from clanker.training.drafting import validation
from clanker.training.drafting.engine import DraftEngine
from clanker.training.session import Session

_COUNTED_TOKENS = 2**18  # to find the commonest tokens


@dataclass
class DraftSession(Session):
    engine: DraftEngine
    data: DataFolder

    def __post_init__(self) -> None:
        super().__post_init__()
        recipe, parent = self.run.recipe, self.engine.parent
        assert recipe.drafter is not None
        self._settings, self._is_training = recipe.drafter, False
        room = recipe.seq_len - self._settings.answer_tokens
        self._prompts = Prompts(self.data.stream("train"), room)
        if cut := self._prompts.count_too_long():
            log.warning(
                "%s of %s prompts are longer than the %s tokens that a row leaves them, and lose "
                "their start. To train on them whole, start a run with a larger --seq-len.",
                *(f"{cut:,}", f"{len(self._prompts):,}", f"{room:,}"),
            )
        stop_ids = stop_ids_of_stock(parent)
        if not stop_ids or self.data.meta.chat is not None:
            stop_ids |= stop_ids_of(self.data.meta.chat, Tokenizer.load(self.data.tokenizer_file))
        self._answerer = Answerer(parent, stop_ids, self._settings.answer_batch)

    def _step(self) -> None:
        if self._wants_answers():
            self._answer()
            return
        if not self._is_training:
            self._begin_training()
        if not self.counters.training_steps:
            self._save()  # a rollback then keeps the answers
            self._calibrate()
        stage = self.run.recipe.stage_at(self.progress)
        is_cut = stage.head_tokens and stage.head_tokens < self._settings.parent.vocab_size
        self.engine.common = self._commonest[: stage.head_tokens] if is_cut else None
        super()._step()

    def _wants_answers(self) -> bool:
        answers, budget = self.engine.answers, self._budget_schedule.budget
        answered = len(answers) - answers.held_out
        if self.counters.training_steps or not len(answers):
            return not len(answers)
        if answered in (0, len(self._prompts)):
            return answered < len(self._prompts)
        if budget.unit == "hours":
            return self.counters.seconds < self._settings.answer_share * budget.total * 3600
        per_step = self.run.recipe.step_shape(self.run.recipe.stages[0]).tokens
        tokens = budget.total * (per_step if budget.unit == "steps" else 1)
        return (
            int(answers.lengths[answers.held_out :].sum()) * self._settings.answer_passes < tokens
        )

    def _answer(self) -> None:
        """One step. It is given up if the session must end, since it can take a minute."""
        began, counters, before = self.supervisor.clock(), self.counters, self.engine.answers
        if counters.step:
            size, seed = self._settings.answer_batch, self.run.recipe.seed
            prompts = self._prompts.batch(counters.step - 1, size, seed)
        else:
            prompts = validation.held_out_prompts(self.data, self.run)
        if (answers := self._answers_of_all_ranks(prompts)) is None:
            return
        seconds = float(self.ranks.gather([self.supervisor.clock() - began]).min())
        self.engine.answers = before.plus(prompts, answers)
        self.counters = replace(
            counters,
            step=counters.step + 1,
            answer_steps=counters.step + 1,
            seconds=counters.seconds + seconds,
        )
        budget = self._budget_schedule.budget
        self._budget_schedule = BudgetSchedule(budget, self.counters.spent(budget.unit))
        self._note_what_is_due()
        self._validation_due = False
        if self.leader:
            done, rate = self.engine.answers, sum(map(len, answers)) / max(seconds, 1e-6)
            count = len(done) - done.held_out
            self.leader.reporter.answers(self.counters, count, len(self._prompts), rate)

    def _answers_of_all_ranks(self, prompts: list[list[int]]) -> list[list[int]] | None:
        def on_pass() -> None:
            self._expect(f"Answering, in step {self.counters.step + 1},", slow=True)
            if self.time_box.signal or not self._has_time():
                raise Abandoned

        limit, mine = self._settings.answer_tokens, self.ranks.share_of(len(prompts))
        table, gave_up = np.zeros((len(prompts), 1 + limit)), False  # a length, and then tokens
        try:
            on_pass()
            answers = self._answerer.answer(prompts[mine.start : mine.stop], limit, on_pass)
            for row, answer in zip(mine, answers, strict=True):
                table[row, : 1 + len(answer)] = len(answer), *answer
        except Abandoned:
            gave_up = True
        if self.ranks.any(gave_up):
            return None
        table = self.ranks.gather(table.flatten()).sum(axis=0).reshape(table.shape).astype(int)
        return [row[1 : 1 + row[0]].tolist() for row in table]

    def _begin_training(self) -> None:
        answers = self.engine.answers
        stream = AnsweredStream(answers, self._prompts, self._settings.parent.vocab_size)
        log.info(
            "Training on %s by the parent, and on %s as they are.",
            counted(len(answers) - answers.held_out, "answer"),
            counted(len(self._prompts.others), "document"),
        )
        if unanswered := len(self._prompts) - (len(answers) - answers.held_out):
            log.info(
                "The budget leaves %s unanswered. Raising it later only adds passes over these.",
                counted(unanswered, "prompt"),
            )
        seen = stream.read(0, min(len(stream), _COUNTED_TOKENS))
        if not (seen.scored[1:] & seen.scored[:-1]).any():
            raise UsageError(
                "The parent ends every answer at its first token, so there is nothing to draft. "
                "Check that the source holds prompts that suit it, and start another run."
            )
        ids, counts = np.unique(seen.tokens[seen.scored], return_counts=True)
        self._commonest = torch.from_numpy(ids[np.argsort(-counts, kind="stable")])
        self.batches.read_from(stream)
        self._is_training = True

    def _calibrate(self) -> None:
        self._expect("The first reading of the parent", slow=True)
        batch = self.batches.draw(self.run.recipe.stages[0], 0, 0)
        if examples := getattr(batch, "examples", ()):
            self.engine.fit_to_parent(examples[:4])

    def _validate(self) -> None:
        if self.counters.training_steps:
            super()._validate()


def longest_batch(recipe: Recipe, stage: Stage) -> Batch:
    """A step in which every row is one answer, which takes the most memory."""
    shape = recipe.step_shape(stage)
    rows = Rows.of_documents([np.zeros(shape.row_len)] * shape.rows)
    return stage.kind.training(stage).training_batch(
        rows, shape.row_len, shape.span, torch.Generator()
    )
