"""Whether a sweep's pilots compare: they may differ only in what the sweep varies.

What a command gives is checked before anything is spent. What it leaves out shows only once a new
pilot stands beside an earlier one.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from clanker.errors import UsageError
from clanker.launch.checks import asked_data
from clanker.launch.data import data_disagreements
from clanker.launch.pilots import Pilot
from clanker.prep import specs
from clanker.recipe.resolve import disagreements
from clanker.runs.view import RunView, differing_settings
from clanker.storage.places import is_hub_id

_TABLES_WITHOUT_DERIVED_FIELDS = ("optimizer.", "schedule.")
_ANOTHER_SWEEP = "give the sweep another name with --run"


def check_request(pilots: Sequence[Pilot], views: Mapping[str, RunView]) -> None:
    """Refuse options that the earlier ones of these pilots were not trained with."""
    earlier = [(pilot, views[pilot.name]) for pilot in pilots if pilot.name in views]
    for number, (pilot, view) in enumerate(earlier):
        # Reading the text takes time, and `check_alike` holds the others to the first's data.
        text = _text_disagreements(pilot, view) if number == 0 else ()
        for request, kept in itertools.chain(_disagreements(pilot, view), text):
            raise UsageError(
                f"{request}, but the earlier pilot {pilot.name} has {kept}, so their scores would "
                f"not compare. Give what that pilot has, or {_ANOTHER_SWEEP}."
            )


def check_alike(pilots: Sequence[Pilot], views: Mapping[str, RunView]) -> None:
    """Refuse pilots that differ in something that their varied values cannot account for."""
    begun = [pilot for pilot in pilots if pilot.name in views]
    for first, second in itertools.combinations(begun, 2):
        one, other = views[first.name], views[second.name]
        apart = _differing_origins(one, other)
        if _shaping_values(first) == _shaping_values(second):
            apart += unvaried_settings([first, second], views)
        if apart:
            raise UsageError(
                f"The pilots {first.name} and {second.name} differ in {', '.join(apart)}, which "
                "this sweep does not vary, so their scores do not compare. Delete the one that "
                f"you do not want, or {_ANOTHER_SWEEP}."
            )


def unvaried_settings(pilots: Sequence[Pilot], views: Mapping[str, RunView]) -> list[str]:
    """Those in which the pilots differ, apart from the seed and the data's options."""
    varied = {"seed", *(path for pilot in pilots for path in pilot.varied)}
    paths = differing_settings([views[pilot.name] for pilot in pilots if pilot.name in views])
    return [path for path in paths if path not in varied and not path.startswith("data.")]


def _disagreements(pilot: Pilot, view: RunView) -> Iterator[tuple[str, object]]:
    asked, run = pilot.options.train, view.record
    yield from disagreements(view.recipe, asked.recipe)
    if (budget := asked.budget.chosen()) != run.budget:
        yield f"A pilot's budget is {budget}", run.budget
    parent, kept = asked.recipe.init_from, run.init_from
    if parent and parent != kept and (kept is None or (is_hub_id(parent) and is_hub_id(kept))):
        yield f"--init-from is {parent}", kept or "no parent"  # a folder may have moved
    yield from data_disagreements(run.data, asked_data(pilot.options))


def _text_disagreements(pilot: Pilot, view: RunView) -> Iterator[tuple[str, object]]:
    meta, asked = view.record.data, specs.absolute(asked_data(pilot.options))
    for spec in filter(specs.is_local, specs.specs_of(asked.stored())):
        try:
            digest = specs.list_files(spec, meta.options.suffix).digest()
        except UsageError:  # it is on Modal's volume, or gone, and the tokens may not be
            continue
        if digest not in meta.pins.values():
            yield f"The text is now that of {spec}", "other text"


def _differing_origins(one: RunView, other: RunView) -> list[str]:
    parents = {view.record.parent and view.record.parent.sha256 for view in (one, other)}
    differences = {
        "their parent": len(parents) > 1,
        "their data": one.record.data.fingerprint != other.record.data.fingerprint,
    }
    return [name for name, differs in differences.items() if differs]


def _shaping_values(pilot: Pilot) -> dict[str, str]:
    """The varied values from which the defaults of other fields may follow."""
    pairs = pilot.varied.items()
    return {path: v for path, v in pairs if not path.startswith(_TABLES_WITHOUT_DERIVED_FIELDS)}
