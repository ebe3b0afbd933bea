"""What a run takes from its data once that is there: the size of a step, and of an epoch."""

from dataclasses import replace

from clanker.console.log import counted, log
from clanker.data.folder import DataFolder
from clanker.planning.estimate import MOST_PASSES
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.step_size import DataSize, suited_to
from clanker.run_control.request import RunPlan


def fitted_to(data: DataFolder, plan: RunPlan, options: RecipeOptions, ranks: int) -> RunPlan:
    from clanker.data.row_order import epoch_tokens  # numpy, which a laptop can do without

    recipe = plan.recipe
    if plan.history.record is None:
        suited = suited_to(DataSize.of(data.meta), options, recipe, ranks)
        if suited != options:
            recipe = new_recipe(suited, ranks=ranks, source=plan.source)
            log.info(
                "To suit %s tokens of data, a step is %s of %s tokens. --batch sets another.",
                *(f"{data.meta.train_tokens:,}", counted(recipe.batch, "row")),
                f"{recipe.seq_len:,}",
            )
    budget = plan.budget
    if budget.epochs:
        if budget.epochs > MOST_PASSES and recipe.stages[-1].kind.has_causal_mode:
            log.warning("More than %d epochs tend to overfit. Watch the validation.", MOST_PASSES)
        budget = budget.over(epoch_tokens(data.stream("train"), recipe.seq_len))
    return replace(plan, recipe=recipe, budget=budget)
