"""Opening a run: every decision and refusal that comes before a GPU is used. No torch here.

Starting is resuming from nothing. The caller holds the folder's lock.
"""

import math
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from clanker.console.log import log
from clanker.data.folder import DataFolder
from clanker.devices.gpu_specs import TPU_V5E, card_named
from clanker.devices.probe import choose_device
from clanker.errors import UsageError, require_extra
from clanker.export.engines import engine_warning
from clanker.hub_mirror.history import History, open_history
from clanker.model_loading.files import ModelFiles, open_model, pin_model_name
from clanker.model_loading.published_drafter import published_table
from clanker.planning.dataset import long_document_warning
from clanker.planning.drafter import plan_of, small_gain_warning
from clanker.planning.estimate import MOST_PASSES, Machine, Plan
from clanker.planning.measured import find_speed
from clanker.planning.render import short_form
from clanker.recipe.budget import Budget, BudgetSchedule, Counters
from clanker.recipe.files import encode_recipe
from clanker.recipe.flops import state_bytes
from clanker.recipe.resolve import asks_for_drafter, check_agrees, find_size, new_recipe
from clanker.recipe.schema import Recipe
from clanker.recipe.step_size import check_epochs, follows_data
from clanker.recipe.xla_support import check_fits_chips, check_trains_on_xla
from clanker.run_control.fitting import fitted_to
from clanker.run_control.given_data import check_data
from clanker.run_control.health import given_up_message
from clanker.run_control.options import TrainOptions
from clanker.run_control.parent import find_parent, start_id_of
from clanker.run_control.request import DataEstimate, RunPlan, SessionRequest
from clanker.run_control.spending import affordable_deadline
from clanker.run_folder.checkpoint import Checkpoint
from clanker.run_folder.metrics import of_kind, read_metrics
from clanker.run_folder.records import Lineage, RunRecord, is_finished
from clanker.run_folder.retention import check_room
from clanker.run_folder.run import METRICS_FILE, RunFolder, run_name_from

_ADVICE = {
    "adapt": "The adapt recipe retrains every weight to attend both ways, which loses much of the "
    "parent's quality and its left-to-right mode. Unless you need infilling, prefer --recipe draft "
    "to make the parent faster, or --recipe blocks --lora-rank 16 to teach it new text.",
    "convert": "The convert recipe adds a diffusion mode that only our own decoder runs, and that "
    "is seldom faster than the parent. For speed, prefer --recipe draft.",
}


@dataclass(frozen=True)
class OpenRun:
    folder: RunFolder
    record: RunRecord
    recipe: Recipe
    budget_schedule: BudgetSchedule
    checkpoint: Checkpoint | None  # verified
    head: Lineage  # which the next save descends from
    source: ModelFiles | None = None
    low_disk: bool = False
    superseded: frozenset[str] = frozenset()  # the mirror's side of a fork that the user gave up
    deadline: float = math.inf  # of the session, which --max-dollars may have brought forward
    owes_validation: bool = False  # of `checkpoint`, since the last session ended before it

    @property
    def counters(self) -> Counters:
        return self.checkpoint.record.counters if self.checkpoint else Counters()

    @property
    def has_work(self) -> bool:
        newest = self.checkpoint.record if self.checkpoint else None
        return self.owes_validation or not is_finished(newest, self.budget_schedule.budget)


def open_run(request: SessionRequest, ranks: int = 1) -> OpenRun:
    ranks = request.gpus.chips or ranks  # which a new run's batch must fill
    with open_history(request.folder, request.options.mirror, request.name) as history:
        # Resolve what is learned, and for how long.
        plan = _resolve(history, request.options, ranks)

        # Refuse what cannot work, before anything is downloaded or prepared.
        if history.newest and history.newest.has_given_up:
            raise UsageError(given_up_message(history.newest))
        will_train = not is_finished(history.newest, plan.budget)
        if will_train and not request.prepare_only:
            _check_device(request, plan.recipe)
        estimate, data = request.data.estimate(plan), None
        if will_train and (chip := card_named(request.gpus.name)) is TPU_V5E:
            check_fits_chips(plan.recipe, estimate.vocab_size, ranks, chip.memory_gib)
        record, deadline = history.record, request.deadline
        max_dollars = request.max_dollars or (record.max_dollars if record else None)
        waits_for_data = plan.budget.awaits_data or (
            record is None and follows_data(request.options.recipe, plan.recipe, plan.budget)
        )
        forecast = None if waits_for_data else _announce(request, plan, estimate, ranks)
        low_disk = will_train and _check_room(plan, estimate)
        if waits_for_data:
            deadline, data = _get_data(request, plan, max_dollars)
            plan = fitted_to(data, plan, request.options.recipe, ranks)
            exact = DataEstimate(data.meta.vocab_size, data.meta.train_tokens)
            _announce(request, plan, exact, ranks)

        # Get the checkpoint to go on from, and the data.
        checkpoint, schedule = _resume_point(history, plan.recipe, plan.budget)
        recipe = plan.recipe
        if record is None or not is_finished(
            checkpoint.record if checkpoint else None, schedule.budget
        ):
            if data is None:
                deadline, data = _get_data(request, plan, max_dollars)
            history.fetch_best()
            if forecast:
                _check_passes(replace(forecast, train_tokens=data.meta.train_tokens), request, plan)
            if record is None:
                record, recipe = _new_run(request, plan, data)
            record = replace(record, data_dir=str(data.path.resolve()))

        # Establish the run in its folder.
        record = replace(
            record,
            budget=schedule.budget,
            mirror=history.target_for(record),
            max_dollars=max_dollars,
        )
        if plan.source and (init_from := request.options.recipe.parent_model):  # it may have moved
            record = replace(record, init_from=pin_model_name(init_from))
        request.folder.establish(record, encode_recipe(recipe))
        return OpenRun(
            folder=request.folder,
            record=record,
            recipe=recipe,
            budget_schedule=schedule,
            checkpoint=checkpoint,
            head=history.head,
            source=plan.source,
            low_disk=low_disk,
            superseded=history.superseded,
            deadline=deadline,
            owes_validation=_owes_validation(request, record, recipe, checkpoint),
        )


def _resolve(history: History, options: TrainOptions, ranks: int) -> RunPlan:
    """A new run takes its recipe from the options. A stored one must agree with them."""
    budget, init_from, stored = options.budget.chosen(), options.recipe.parent_model, history.record
    if stored is None:
        source = (
            open_model(init_from, None, asks_for_drafter(options.recipe)) if init_from else None
        )
        published = published_table(options.recipe)
        recipe = new_recipe(options.recipe, ranks=ranks, source=source, published=published)
        if source and recipe.base in _ADVICE and source.stage.kind.has_causal_mode:
            log.info("%s", _ADVICE[recipe.base])
        if recipe.drafter and (warning := engine_warning(recipe.drafter.parent.model_type)):
            log.warning("%s", warning)
        check_epochs(recipe, budget)
        default_budget = Budget("hours", find_size(recipe.size).budget_hours)
        return RunPlan(recipe, budget or default_budget, history, source)
    recipe = history.recipe()
    check_agrees(recipe, options.recipe)
    check_epochs(recipe, budget)
    if budget and budget.epochs == stored.budget.epochs and budget.awaits_data:
        budget = stored.budget
    needs_parent = recipe.stores_parent_elsewhere or not history.newest
    source = find_parent(stored, init_from, is_needed=needs_parent)
    return RunPlan(recipe, budget or stored.budget, history, source)


def _check_device(request: SessionRequest, recipe: Recipe) -> None:
    session = request.options.session
    if choose_device(recipe.size, session.device, request.gpus) == "xla":
        check_trains_on_xla(recipe, session.precision)
    if recipe.drafter:
        require_extra("transformers", "draft", "A drafter")


def _get_data(
    request: SessionRequest, plan: RunPlan, max_dollars: float | None
) -> tuple[float, DataFolder]:
    """Also the session's deadline, which the spending limit may bring forward."""
    deadline, session = request.deadline, request.options.session
    if not request.is_for_another_machine:
        deadline = affordable_deadline(
            request.folder, max_dollars, session, request.started, deadline
        )
    data = request.data.get(plan, deadline)
    check_data(data, plan)
    return deadline, data


def _announce(
    request: SessionRequest, plan: RunPlan, data: DataEstimate, ranks: int
) -> Plan | None:
    """Say the run's time and price on a launcher's GPUs. A run on a CPU has none."""
    if request.card is None or not (request.gpus.count or find_size(plan.recipe.size).needs_gpu):
        return None
    machine = Machine(request.card, ranks, request.options.session.dollars_per_hour)
    speed = find_speed(request.folder.path.parent, plan.recipe, request.card, ranks)
    parent = request.options.recipe.parent_model
    forecast = plan_of(
        plan.recipe, data.vocab_size, plan.budget, machine, data.train_tokens, speed, parent
    )
    progress = plan.history.newest.progress if plan.history.newest else 0.0
    log.info("%s", short_form(forecast, request.options.session.hours, progress))
    _check_passes(forecast, request, plan)
    return forecast


def _check_passes(forecast: Plan, request: SessionRequest, plan: RunPlan) -> None:
    by_default = plan.history.record is None and request.options.budget.chosen() is None
    most = forecast.useful_passes if plan.recipe.drafter else MOST_PASSES
    if by_default and forecast.passes > most:
        hours = forecast.hours * most / forecast.passes
        in_epochs = "" if plan.recipe.drafter else f", and --epochs {most} is exactly that"
        raise UsageError(
            f"The default budget of {forecast.budget} would pass over this data about "
            f"{forecast.passes:,.0f} times. Add text, or say how long to train: --budget-hours "
            f"{hours:.2g} is about {most:g} passes{in_epochs}."
        )


def _check_room(plan: RunPlan, data: DataEstimate) -> bool:
    """Refuse a disk that is too small. True if the run only fits with the mirror's help."""
    return check_room(
        plan.history.folder,
        state_bytes(plan.recipe, data.vocab_size),
        weights_bytes=4 * plan.recipe.trainable_parameters(data.vocab_size),
        other_bytes=data.new_bytes,
        mirrored=plan.history.target is not None,
    )


def _new_run(request: SessionRequest, plan: RunPlan, data: DataFolder) -> tuple[RunRecord, Recipe]:
    if complaint := long_document_warning(plan.recipe, data.meta):
        log.warning("%s", complaint)
    on_cpu = not (request.gpus.count or request.is_for_another_machine)
    if warning := small_gain_warning(plan.recipe, on_cpu):
        log.warning("%s", warning)
    init_from = request.options.recipe.parent_model
    record = RunRecord(
        id=uuid.uuid4().hex,
        name=request.name or run_name_from(request.folder.path),
        data=data.meta,
        data_dir=str(data.path.resolve()),
        budget=plan.budget,
        init_from=init_from and pin_model_name(init_from),
        parent=plan.source.as_parent() if plan.source else None,
        start_id=start_id_of(plan, data),
    )
    return record, replace(plan.recipe, data=data.meta.options)


def _owes_validation(
    request: SessionRequest, record: RunRecord, recipe: Recipe, checkpoint: Checkpoint | None
) -> bool:
    """Whether a validation fell due at the checkpoint, was cut short, and can be done here."""
    options = request.options.session
    if checkpoint is None or not checkpoint.record.validation_due or options.val_every == 0:
        return False
    has_device = (
        request.gpus.count or options.device == "cpu" or not find_size(recipe.size).needs_gpu
    )
    if (
        request.prepare_only
        or not has_device
        or not Path(request.data_dir or record.data_dir).exists()
    ):
        return False
    events = of_kind(read_metrics(request.folder.path / METRICS_FILE, thin=True), "validation")
    scores = [e.get("val_nelbo") or math.inf for e in events if e["step"] == checkpoint.step]
    best_is_missing = request.folder.best_score() > min(scores, default=math.inf)
    return not scores or best_is_missing


def _resume_point(
    history: History, recipe: Recipe, budget: Budget
) -> tuple[Checkpoint | None, BudgetSchedule]:
    checkpoint = history.newest_good()
    if checkpoint is None:
        return None, BudgetSchedule(budget)
    record = checkpoint.record
    if budget == record.pace.budget or is_finished(record, budget):
        return checkpoint, record.pace
    if (spent := record.counters.spent(budget.unit)) >= budget.total:
        raise UsageError(
            f"The run has already spent {budget.part(spent)}, so a budget of {budget} "
            "leaves no steps for the learning rate to decay in. A tenth more than it has spent is "
            "enough."
        )
    log.info("The budget changes from %s to %s.", record.pace.budget, budget)
    raised = record.pace.is_raised_by(budget, record.counters)
    if raised and record.progress >= recipe.schedule.branch_point and not record.pre_decay:
        checkpoint = _go_back(history, checkpoint)
    schedule, counters = checkpoint.record.pace, checkpoint.record.counters
    if is_finished(checkpoint.record):  # a run so short that its decay was a single step
        return checkpoint, BudgetSchedule(
            budget, counters.spent(budget.unit), recipe.schedule.branch_point
        )
    return checkpoint, schedule.refit(budget, counters)


def _go_back(history: History, newest: Checkpoint) -> Checkpoint:
    """Return the checkpoint before the decay, and keep the newest weights as a model to use."""
    pre_decay = history.go_back(lambda record: record.pre_decay)
    if pre_decay is None:
        log.warning(
            "The checkpoint from before the learning rate's decay is gone, so training goes on "
            "from the newest one, with a longer decay."
        )
        return newest
    folder = history.folder
    kept = folder.keep_finished(newest)
    if (folder.path / METRICS_FILE).exists():
        shutil.copyfile(folder.path / METRICS_FILE, kept.path / METRICS_FILE)
    log.info(
        "Going on from step %d, before the decay. The weights of step %d stay in %s.",
        *(pre_decay.step, newest.step, kept.path),
    )
    return pre_decay
