"""`clanker plan`."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from clanker.cli.subcommand import OutputOptions, command_of, print_json
from clanker.console.log import printable
from clanker.data.folder import DataFolder, DataMeta
from clanker.data.options import BUILTIN_SOURCE, DRAFT_SCALE, PrepOptions
from clanker.data.stored_options import DEFAULT_SCALE, StoredOptions
from clanker.devices.gpu_specs import DEFAULT_GPU, TPU_V5E, name_on_modal, parse_gpu
from clanker.errors import UsageError
from clanker.model_loading.published_drafter import published_table
from clanker.options import PATH, POSITIVE, Lines, flag_name, given, option
from clanker.planning import render, tpu
from clanker.planning.advice import advise, best_of, worthwhile
from clanker.planning.command_line import Commands, Launcher
from clanker.planning.dataset import estimate_tokens, long_document_warning
from clanker.planning.drafter import plan_of, small_gain_warning
from clanker.planning.estimate import Machine, Plan, budget_for
from clanker.planning.instructions import command_table, describe_advice, describe_commands
from clanker.planning.measured import find_speed
from clanker.planning.modal_hardware import MOST_HOURS, Hardware
from clanker.planning.parents import PARENTS, KnownParent
from clanker.planning.quote import Venue, quote_for
from clanker.recipe.budget import Budget
from clanker.recipe.builtin import LORA_RECIPES, NAMES
from clanker.recipe.options import DEFAULT_HOURS, BudgetOptions, RecipeOptions
from clanker.recipe.overrides import parse_overrides
from clanker.recipe.resolve import asks_for_drafter, chosen_size, file_data, find_size, new_recipe
from clanker.recipe.step_size import DataSize, check_epochs, follows_data, suited_to
from clanker.recipe.xla_support import check_trains_on_xla
from clanker.run_folder.lookup import RUNS_ROOT
from clanker.serialization.tables import Table, json_line
from clanker.sizes import SIZES


@dataclass(frozen=True)
class PlanOptions:
    dollars: float | None = option(
        "The spending limit, for the run and its trials together.", POSITIVE
    )
    gpu: str = option(
        f"The GPU, such as RTX4090; H100:8 is eight. Or a free TPU: {tpu.TPU_NAMES}.",
        default=DEFAULT_GPU,
    )
    hours: float = option("A session's length.", POSITIVE, default=DEFAULT_HOURS)
    dollars_per_hour: float | None = option(
        "The price of a machine that you rent.", POSITIVE, if_unset="Modal's, or a typical one"
    )
    source: tuple[str, ...] | None = option(
        "Your text, as a launcher takes it. Repeatable.",
        Lines(),
        if_unset="FineWeb-Edu",
        metavar="SRC",
        multiple=True,
    )
    scale: float | None = option(
        "Training tokens that you have, in billions.", POSITIVE, if_unset=f"{DEFAULT_SCALE:g}"
    )
    data_dir: Path | None = option("Plan for this prepared data.", PATH)
    runs_root: Path = option(
        "Where to look for a pilot's or --smoke's measured speed.", PATH, default=RUNS_ROOT
    )


@dataclass(frozen=True)
class _Planner:
    """What all the plans of one command share."""

    options: PlanOptions
    machine: Machine
    budget: Budget
    meta: DataMeta | None
    source_tokens: float | None
    venue: Venue
    launcher: Launcher

    def plan(self, asked: RecipeOptions, parent: KnownParent | None = None) -> Plan:
        card, count = self.machine.card, self.machine.count
        recipe = new_recipe(asked, ranks=count, source=parent, published=published_table(asked))
        vocab_size = recipe.data.vocab_size or find_size(recipe.size).vocab_size
        tokens = StoredOptions(scale=self.options.scale or recipe.data.scale).max_tokens
        if self.source_tokens is not None:
            tokens = int(min(tokens, self.source_tokens))
        elif recipe.drafter and not (recipe.data.source or self.options.scale):
            tokens = StoredOptions(scale=recipe.data.scale or DRAFT_SCALE).max_tokens
        elif not (recipe.data.source or recipe.drafter or find_size(recipe.size).needs_gpu):
            tokens = int(min(tokens, estimate_tokens([BUILTIN_SOURCE], None)))
        if self.meta is not None:
            vocab_size, tokens = self.meta.vocab_size, self.meta.train_tokens
        check_epochs(recipe, self.budget)
        if follows_data(asked, recipe, self.budget):
            size = DataSize.of(self.meta) if self.meta else DataSize(tokens, recipe.seq_len, True)
            suited = suited_to(size, asked, recipe, count)
            recipe = recipe if suited == asked else new_recipe(suited, ranks=count, source=parent)
        return plan_of(
            recipe=recipe,
            vocab_size=parent.vocab_size if parent else vocab_size,
            budget=self.budget,
            machine=self.machine,
            train_tokens=max(tokens, 1),
            measured=find_speed(self.options.runs_root, recipe, card, count),
            parent=parent.name if parent else None,
            is_prepared=self.meta is not None and parent is None,
        )

    def commands(self, plan: Plan, recipe: RecipeOptions) -> Commands:
        return self.launcher.commands(quote_for(plan, self.venue, self.options.dollars), recipe)


@command_of(
    RecipeOptions,
    BudgetOptions,
    PlanOptions,
    OutputOptions,
    first="dollars budget_hours gpu dollars_per_hour source scale size init_from recipe",
    example="clanker plan --dollars 60 --gpu RTX4090 --dollars-per-hour 0.4",
)
def command(
    asked: RecipeOptions, length: BudgetOptions, options: PlanOptions, output: OutputOptions
) -> None:
    """Estimate what a budget buys. Without --size, say how best to spend it."""
    planner = _planner(asked, length, options)
    if planner.machine.card is TPU_V5E:
        table, text = _on_tpu(planner, asked)
        print(json_line(table) if output.json else printable(text))
        return
    meta, hours = planner.meta, options.hours
    plan, sizes = planner.plan(asked, _parent(asked)), []
    if _suits_every_size(asked):
        names = [name for name, size in SIZES.items() if size.needs_gpu]
        sizes = [planner.plan(replace(asked, size=name)) for name in names]
    best = best_of(sizes).recipe.size if sizes and plan.budget.unit == "hours" else None
    warning = long_document_warning(plan.recipe, meta) if meta else None
    warning = warning or small_gain_warning(plan.recipe, not find_size(plan.recipe.size).needs_gpu)
    if asked.size is None and sizes:
        table, text, ending = _comparison(planner, sizes, asked)
    else:
        named = asked if asked.init_from else replace(asked, size=plan.recipe.size)
        commands = planner.commands(plan, named) if plan.fits else None
        table = render.as_table(plan, hours) | command_table(commands)
        text = render.long_form(plan, hours)
        smaller = "parent" if asked.init_from else "--size"
        ending = f"It needs a larger GPU, a smaller {smaller} or a smaller --seq-len."
        if asked.init_from and plan.recipe.base in LORA_RECIPES and not plan.recipe.lora_rank:
            ending += " Or try --lora-rank 16, which trains a small update of the frozen parent."
        if commands:
            ending = describe_commands(plan, commands)
        if best and best != plan.recipe.size:
            ending = f"By a scaling law, {best} gives the best model for this budget.\n{ending}"
        if asked.init_from and plan.recipe.base == "adapt" and not asked.recipe:
            ending = f"{render.ADAPT_NOTE}\n{ending}"
    if output.json:
        print_json({**table, "best_size": best, "warning": warning})
        return
    price_note = render.describe_price(planner.machine, planner.venue.on_modal)
    source_note = (
        None if meta else render.describe_source(plan, options.scale, planner.source_tokens)
    )
    print(printable("\n".join(filter(None, [text, price_note, source_note, warning, ending]))))


def _on_tpu(planner: _Planner, asked: RecipeOptions) -> tuple[Table, str]:
    """One size, or else each that needs more than a CPU."""
    hours = min(planner.options.hours, tpu.SESSION_HOURS[planner.machine.count])
    choices = [asked]
    if asked.size is None and _suits_every_size(asked):
        choices = [replace(asked, size=name) for name, size in SIZES.items() if size.needs_gpu]
    plans = [tpu.TpuPlan(**_fields_of(planner.plan(each, _parent(each)))) for each in choices]
    best = best_of(plans)
    assert isinstance(best, tpu.TpuPlan)
    flags = planner.launcher.free_flags(cut := worthwhile(best), choices[plans.index(best)])
    table = best.table(hours) | {"sizes": [plan.table(hours) for plan in plans]}
    data = render.describe_source(best, planner.options.scale, planner.source_tokens)
    parts = [tpu.describe_tpu(plans, hours), None if planner.meta else data]
    return table, "\n".join(filter(None, [*parts, tpu.describe_command(best, cut, flags, hours)]))


def _fields_of(plan: Plan) -> Table:
    check_trains_on_xla(plan.recipe)
    return {field.name: getattr(plan, field.name) for field in fields(Plan)}


def _planner(asked: RecipeOptions, length: BudgetOptions, options: PlanOptions) -> _Planner:
    gpu, hours = options.gpu, options.hours
    free = tpu.tpu_named(gpu)
    if free and (options.dollars or options.dollars_per_hour):
        raise UsageError(f"{gpu} is planned as a free one. Give its --budget-hours, not dollars.")
    card, count = (free.card, free.count) if free else parse_gpu(gpu, on_modal=False)
    on_modal = card.on_modal and not options.dollars_per_hour and not options.data_dir
    if on_modal and hours > MOST_HOURS:
        raise UsageError(
            f"--hours is one session's length, and Modal allows {MOST_HOURS:g} at most. For the "
            f"whole run's length, give --budget-hours {hours:g}."
        )
    if options.source and options.data_dir:
        raise UsageError("--source and --data-dir each name the data. Give only one.")
    price = Hardware.with_gpu(gpu).dollars_per_hour if on_modal else options.dollars_per_hour
    machine = Machine(card, count, price)
    meta = DataFolder.open(options.data_dir).meta if options.data_dir else None
    suffixes = file_data(asked).stored().suffix
    return _Planner(
        options=options,
        machine=machine,
        budget=_budget(asked, length, options, machine),
        meta=meta,
        source_tokens=estimate_tokens(options.source, suffixes) if options.source else None,
        venue=Venue(hours, on_modal),
        launcher=Launcher(
            name_on_modal(gpu) if on_modal else None, _data_options(options, meta), options.data_dir
        ),
    )


def _suits_every_size(asked: RecipeOptions) -> bool:
    others = replace(asked, size=None, seed=None, recipe=None, lr_scale=None, set=None)
    tables = {override.table for override in parse_overrides(asked.set)}
    is_built_in = asked.recipe in (None, *NAMES)
    return others == RecipeOptions() and is_built_in and tables <= {"optimizer", "schedule"}


def _comparison(
    planner: _Planner, sizes: list[Plan], asked: RecipeOptions
) -> tuple[Table, str, str]:
    """The sizes beside a conversion and a drafter: for JSON, in words, and the advice."""
    hours = planner.options.hours

    def of_parents(recipe: str) -> list[Plan]:
        return [planner.plan(RecipeOptions(recipe=recipe, seed=asked.seed), p) for p in PARENTS]

    advice = advise(sizes, of_parents("convert"), of_parents("draft"))

    def commands_for(plan: Plan) -> Commands:
        if plan.parent:
            named = RecipeOptions(recipe=plan.recipe.base, init_from=plan.parent, seed=asked.seed)
            return planner.commands(plan, named)
        return planner.commands(plan, replace(asked, size=plan.recipe.size))

    table = {
        "sizes": [render.as_table(plan, hours) for plan in sizes],
        "convert": advice.converted and render.as_table(advice.converted, hours),
        "draft": advice.drafted and render.as_table(advice.drafted, hours),
        **command_table(commands_for(advice.chosen) if advice.chosen else None),
    }
    plans = [*sizes, *filter(None, [advice.converted, advice.drafted])]
    return table, render.comparison(plans, hours), describe_advice(advice, commands_for)


def _budget(
    asked: RecipeOptions, length: BudgetOptions, options: PlanOptions, machine: Machine
) -> Budget:
    chosen = length.chosen()
    if options.dollars and chosen:
        flag = flag_name(next(given(length))[0])
        raise UsageError(f"--dollars and {flag} each set the run's length. Give only one.")
    if options.dollars:
        return budget_for(options.dollars, machine, options.hours)
    return chosen or Budget("hours", find_size(chosen_size(asked)).budget_hours)


def _data_options(options: PlanOptions, meta: DataMeta | None) -> PrepOptions:
    """The flags with which a launcher prepares the same text, for whatever tokenizer."""
    if meta is None:
        return PrepOptions(source=options.source, scale=options.scale)
    return replace(
        PrepOptions.of(meta.options), vocab_size=None, tokenizer=None, tokenizer_kind=None
    )


def _parent(asked: RecipeOptions) -> KnownParent | None:
    if (name := asked.parent_model) is None:
        return None
    from clanker.model_loading.files import open_without_weights
    from clanker.prep.vocabulary import adopt_tokenizer

    model = open_without_weights(name, asks_for_drafter(asked))
    vocab_size = adopt_tokenizer(str(model.tokenizer_file)).vocab_size
    outline = model.outline if model.any_architecture else None
    return KnownParent(
        *(name, model.shape, vocab_size, model.planned_context),
        *(model.recipe, model.stage, outline, model.is_fine_tune),
    )
