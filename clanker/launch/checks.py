"""The checks that a launcher makes before it spends anything."""

from contextlib import closing, suppress

from clanker.data.options import PrepOptions
from clanker.hub_client.failures import HubRefusedError
from clanker.hub_mirror.connection import Connection
from clanker.hub_mirror.layout import Snapshot
from clanker.launch.data import new_options, overlay
from clanker.launch.options import LaunchOptions
from clanker.prep import specs
from clanker.recipe.resolve import check_agrees, chosen_size, file_data, new_recipe
from clanker.recipe.schema import Recipe
from clanker.run_folder.run import check_run_name


def check_values(options: LaunchOptions) -> None:
    """Refuse options that are wrong for any run."""
    if options.run is not None:
        check_run_name(options.run)
    chosen_size(options.train.recipe)
    options.train.budget.chosen()
    options.train.mirror.check()


def check_recipe(options: LaunchOptions, stored: Recipe | None, ranks: int) -> Recipe | None:
    """Check and return the run's recipe. None if it depends on a mirror or on a parent model."""
    asked = options.train.recipe
    if stored is not None:
        check_agrees(stored, asked)
        return stored
    if asked.init_from or options.train.mirror.repo:
        return None
    recipe = new_recipe(asked, ranks=ranks)
    specs.check(new_options(recipe, options.prep), list_local=False)
    return recipe


def asked_data(options: LaunchOptions) -> PrepOptions:
    return overlay(file_data(options.train.recipe), options.prep)


def run_name(options: LaunchOptions) -> str:
    """What --run says, else the name of the run in the mirror, else the size."""
    repo = options.train.mirror.repo
    if options.run is None and repo:
        # It may not exist yet. Opening the run tells that from a token that is refused.
        with closing(Connection(repo)) as connection, suppress(HubRefusedError):
            snapshot = connection.retrying(lambda: Snapshot.take(connection), f"Reading {repo}")
            if snapshot.checkpoints:
                return check_run_name(snapshot.checkpoints[0].run.name)
    return options.run or chosen_size(options.train.recipe)
