"""The training loop: step, save, validate, decide whether to stop.

All ranks take every decision from the same gathered numbers, so they stop at the same step.
"""

import math
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from clanker.console.log import log
from clanker.errors import ClankerError
from clanker.hub_mirror.uploader import Uploader
from clanker.monitoring.reporter import Reporter
from clanker.monitoring.step_report import StepReport
from clanker.recipe.budget import BudgetSchedule, Counters
from clanker.recipe.flops import batch_flops
from clanker.run_control.health import has_diverged, observe
from clanker.run_control.opening import OpenRun
from clanker.run_control.options import SessionOptions
from clanker.run_folder.records import MOST_RETRIES, CheckpointRecord, ScoredBatch
from clanker.training.batches import Batches
from clanker.training.engines.base import Engine
from clanker.training.ranks import Ranks
from clanker.training.rollback import roll_back
from clanker.training.saver import Saver
from clanker.training.supervisor import Supervisor
from clanker.training.validation import Validation

MOST_SKIPPED_IN_A_ROW = 10
_MOST_CHECK_BATCHES = 30
_STALL_FACTOR = 10  # times the slowest that a step should be, which is twice the usual
_SLOW_PHASE_SECONDS = 600.0


@dataclass(frozen=True)
class LeaderServices:
    """What only rank 0 has."""

    saver: Saver
    reporter: Reporter
    uploader: Uploader | None
    ending_seconds: Callable[[], float]  # after the last save: the upload, and the trackers


@dataclass
class Session:
    run: OpenRun
    options: SessionOptions
    engine: Engine
    batches: Batches
    validator: Validation
    supervisor: Supervisor
    stall_seconds: float
    ranks: Ranks
    leader: LeaderServices | None

    def __post_init__(self) -> None:
        self.time_box, self._id = self.supervisor.time_box, uuid.uuid4().hex[:8]
        self._resume_from(
            self.run.checkpoint.record if self.run.checkpoint else None, self.run.budget_schedule
        )
        self._lineage, self._validation_due = self.run.head, self.run.owes_validation
        self._has_stepped = False

    def _resume_from(self, record: CheckpointRecord | None, schedule: BudgetSchedule) -> None:
        self.counters, self._budget_schedule = record.counters if record else Counters(), schedule
        self._losses = record.loss_history if record else None
        self._rollbacks = record.rollbacks if record else ()
        self._stage = self.run.recipe.stage_before(self.progress)  # of the last step
        self._saved_step = self._validated_step = self.counters.step
        self._saved_at = self.time_box.clock()
        self._skipped_in_a_row = 0
        self._save_due = self._validation_due = False
        self._decay_begins = False  # until the checkpoint that a raised budget needs is saved
        self._is_consistent = True  # false while the state and the counters disagree

    @property
    def progress(self) -> float:
        return self._budget_schedule.progress(self.counters)

    def train(self) -> str:
        """Returns why it stopped. The last save may still be being written."""
        try:
            if self._validation_due:
                self._validate()
            elif not self.counters.step and self.options.val_every:
                self._score_parent()
            while (reason := self._reason_to_stop()) is None:
                self._step()
                if has_diverged(self._losses):
                    self._roll_back()
                elif not self._skipped_in_a_row and not (self._losses and self._losses.strikes):
                    self._save_if_due()  # so doubtful weights displace no good checkpoint
                    if self._validation_due:
                        self._validate()
        except Exception:
            if (
                self._is_consistent
                and not self._skipped_in_a_row
                and not has_diverged(self._losses)
            ):
                with suppress(Exception):  # the first error is the one to report
                    self._save()
            raise
        self._save()
        is_validated = self._validated_step == self.counters.step
        if self.options.val_every and reason != "failure" and not is_validated:
            self._validate()
        return reason

    def _step(self) -> None:
        began, progress, counters = self.supervisor.clock(), self.progress, self.counters
        stage = self.run.recipe.stage_at(progress)
        shape = self.run.recipe.step_shape(stage)
        lr_scale = self.run.recipe.lr_scale(progress) / 2 ** len(self._rollbacks)
        self._expect(f"Step {counters.step + 1}", slow=not self._has_stepped)
        batch = self.batches.get(stage, counters.step, counters.rows)
        self._is_consistent, self._has_stepped = False, True
        outcome = self.engine.step(
            batch, shape, lr_scale, counters.training_steps - counters.skipped_steps
        )
        losses, durations = self.ranks.gather([outcome.loss, self.supervisor.clock() - began]).T
        seconds = max(float(durations.min()), 1e-6)  # the others may have waited for a paused rank
        self.time_box.note_step(seconds, shape)
        self._stage = stage
        self.counters = replace(
            counters,
            step=counters.step + 1,
            rows=counters.rows + shape.rows,
            tokens=counters.tokens + shape.tokens,
            seconds=counters.seconds + seconds,
            skipped_steps=counters.skipped_steps + outcome.skipped,
        )
        if not outcome.skipped:
            self.engine.sharpen(self.run.recipe.sharpening(progress, self.progress))
        loss = math.nan if outcome.skipped else float(losses.sum())
        self._observe(ScoredBatch(counters.step, counters.rows, loss))
        self._decay_begins |= progress < self.run.recipe.schedule.branch_point <= self.progress
        self._note_what_is_due()
        if self._is_finished or self.run.recipe.stage_at(self.progress) != stage:
            self._check_stage_end()
        self._is_consistent = True
        if self.leader:
            report = StepReport(
                step=self.counters.step,
                tokens=self.counters.tokens,
                progress=self.progress,
                stage=self.run.recipe.stages.index(stage) + 1,
                objective=stage.objective,
                loss=float(losses.sum()),
                grad_norm=outcome.grad_norm,
                lr=lr_scale * self.run.recipe.optimizer.matrix_lr,
                seconds=seconds,
                tokens_per_second=shape.tokens / seconds,
                skipped=outcome.skipped,
            )
            flops = batch_flops(self.run.recipe, self.run.record.data.vocab_size, batch)
            memory_bytes, fallbacks = self.engine.peak_memory_bytes(), self.engine.fallbacks
            self.leader.reporter.step(report, flops, memory_bytes, self.counters, fallbacks)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if outcome.skipped else 0
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise ClankerError(
                f"The gradient was not finite for {MOST_SKIPPED_IN_A_ROW} steps in a row, up to "
                f"step {self.counters.step}. Try --precision fp32, or a new run from these "
                "weights (--init-from) with lower learning rates."
            )

    @property
    def _is_finished(self) -> bool:
        return self._budget_schedule.is_finished(self.counters)

    def _expect(self, phase: str, *, slow: bool = False) -> None:
        shape = self.run.recipe.step_shape(self.run.recipe.stage_at(self.progress))
        seconds = max(self.stall_seconds, _STALL_FACTOR * self.time_box.slowest_step(shape))
        self.supervisor.expect(phase, max(5 * seconds, _SLOW_PHASE_SECONDS) if slow else seconds)

    def _observe(self, batch: ScoredBatch, step: int | None = None) -> None:
        stage = self.run.recipe.stages.index(self._stage)
        vocab_size = self.run.record.data.vocab_size

        def score_again(earlier: ScoredBatch) -> float:
            return self._score(earlier.step, earlier.first_row).loss

        self._losses = observe(self._losses, stage, batch, vocab_size, score_again, step)

    def _score(self, step: int, first_row: int) -> ScoredBatch:
        """A batch of the last step's stage, with no update."""
        self._expect(f"The check after step {self.counters.step}")
        batch = self.batches.draw(self._stage, step, first_row)
        loss = self.engine.loss(batch, self.run.recipe.step_shape(self._stage))
        return ScoredBatch(step, first_row, float(self.ranks.gather([loss]).sum()))

    def _check_stage_end(self) -> None:
        """At a stage's end no further loss will judge the weights, so try them on further rows."""
        rows, counters = self.run.recipe.step_shape(self._stage).rows, self.counters
        for ahead in range(_MOST_CHECK_BATCHES):
            batch = self._score(counters.step + ahead, counters.rows + ahead * rows)
            self._observe(batch, counters.step + 1)
            if self._losses is None or not self._losses.strikes or has_diverged(self._losses):
                return
        self._losses = None  # too noisy to judge, and most of them were within the limit

    def _roll_back(self) -> None:
        self._expect("The rollback", slow=True)
        record, self._is_consistent = None, False
        if leader := self.leader:
            record = roll_back(self.run, self._next_record(), self.engine, leader.saver)
            leader.reporter.rewind(record.counters, record.progress)
        record = self.ranks.from_leader(record)
        self.engine.synchronize()
        self._resume_from(record, record.pace)

    def _reason_to_stop(self) -> str | None:
        failed = len(self._rollbacks) > MOST_RETRIES
        if self.leader:
            refused = self.leader.uploader is not None and self.leader.uploader.conflict is not None
            failed |= refused or self.leader.saver.has_failed
        asked = self.leader is not None and self.leader.reporter.stop_requested
        mine = [failed, self.time_box.signal, not self._has_time(), asked]
        failed, number, late, asked = self.ranks.gather(mine).max(axis=0).tolist()
        if number and not self.time_box.signal:
            self.time_box.on_signal(int(number))
        at_step = self.counters.step >= (self.options.stop_at_step or math.inf)
        reasons = {
            "failure": failed,
            "signal": number,
            "finished": self._is_finished,
            "request": at_step or asked,
            "time": late,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _has_time(self, extra_seconds: float = 0.0) -> bool:
        if self.leader:
            saves = 1.5 + self.leader.saver.is_writing
            extra_seconds += saves * self.leader.saver.seconds + self.leader.ending_seconds()
        recipe = self.run.recipe
        return self.time_box.has_time(
            recipe.step_shape(recipe.stage_at(self.progress)), extra_seconds
        )

    def _note_what_is_due(self) -> None:
        step, options = self.counters.step, self.options
        overdue = self.time_box.clock() - self._saved_at >= 60 * options.ckpt_minutes
        validating = bool(
            options.val_every and (step % options.val_every == 0 or self._is_finished)
        )
        self._validation_due |= validating
        self._save_due |= validating or overdue or step % options.ckpt_every == 0

    def _save_if_due(self) -> None:
        """One that falls due while the last is being written is skipped, unless it is needed."""
        due, self._save_due = self._save_due, False
        needed = self._decay_begins or self._is_finished
        if needed or (due and self.leader is not None and self.leader.saver.is_ready):
            self._save(may_wait=needed)

    def _save(self, *, may_wait: bool = True) -> None:
        if may_wait:
            self._expect(f"The save of step {self.counters.step}", slow=True)
        leader = self.leader
        if leader and self._saved_step != self.counters.step and not leader.saver.has_failed:
            self._saved_step, self._saved_at = self.counters.step, self.time_box.clock()
            leader.saver.save(self._next_record())
        self._decay_begins = False

    def _next_record(self) -> CheckpointRecord:
        self._lineage = self._lineage.next(self._id)
        return CheckpointRecord(
            run=self.run.record,
            lineage=self._lineage,
            counters=self.counters,
            pace=self._budget_schedule,
            objective=self._stage.objective,
            pre_decay=self._decay_begins,
            weights_sha256="",
            files={},
            validation_due=self._validation_due,
            loss_history=self._losses,
            rollbacks=self._rollbacks,
        )

    def _score_parent(self) -> None:
        """Before step 1 the weights are the parent's, so it never has to be loaded again."""
        if (parent := self.run.source) is not None:
            self._expect("The parent's scores", slow=True)
            if (scores := self.validator.beside_parent(parent.stage)) and self.leader:
                self.leader.reporter.parent(scores)

    def _validate(self) -> None:
        """If time is short or a signal has come it stays due, unless no session will follow."""
        step, rate = self.counters.step, self.counters.tokens / self.counters.seconds
        needed = self.validator.seconds or self.validator.tokens / rate + 1
        hurried = self.ranks.any(bool(self.time_box.signal) or not self._has_time(needed))
        if hurried and not self._is_finished:
            return
        self._expect(f"The validation of step {step}", slow=True)
        self._validated_step, self._validation_due = step, False
        values = self.validator.measure(self._stage)
        if values and self._is_finished and (scores := self.validator.beside_parent(self._stage)):
            values["scores"] = scores
        if self.leader and values:
            self.leader.reporter.validation(step, values, self.validator.samples(self._stage))
            if "val_nelbo" in values:
                self.leader.saver.note_validation(step, values["val_nelbo"])
        elif self.leader:
            log.warning("There is no validation score for step %d.", step)
