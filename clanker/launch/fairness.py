"""Whether a sweep's pilots compare: they may differ only in what the sweep varies.

What a command gives or leaves out is checked before anything is spent. The pilots are also compared
as they turn out, since a parent's shape and a machine's number of GPUs are not among the options.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from clanker.data.options import PrepOptions
from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError
from clanker.launch.checks import asked_data
from clanker.launch.data import data_disagreements, new_options, shown
from clanker.launch.pilots import Pilot
from clanker.options import flag_name, given
from clanker.prep import specs
from clanker.recipe.resolve import disagreements, new_recipe
from clanker.runs.view import RunView, differing_settings
from clanker.storage.metrics import of_kind
from clanker.storage.places import is_hub_id

_TABLES_WITHOUT_DERIVED_FIELDS = ("optimizer.", "schedule.")
_FROM_A_PARENT = ("tokenizer", "tokenizer_kind", "vocab_size")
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


def check_nothing_left_out(pilots: Sequence[Pilot], views: Mapping[str, RunView]) -> None:
    """Refuse to begin a pilot without an option that the earlier ones were trained with."""
    for pilot in pilots:
        if (view := views.get(pilot.name)) is None:
            continue
        for name, kept in itertools.chain(
            _recipe_left_out(pilot, view), _data_left_out(pilot, view)
        ):
            raise UsageError(
                f"This command leaves out {name}, which is {kept} in the earlier pilot "
                f"{pilot.name}, so a new pilot's score would not compare. Give the options that "
                f"the sweep began with, or {_ANOTHER_SWEEP}."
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


def _recipe_left_out(pilot: Pilot, view: RunView) -> Iterator[tuple[str, object]]:
    asked = pilot.options.train.recipe
    if asked.init_from:  # whose shape is not known here
        return
    if view.record.init_from:
        yield "--init-from", view.record.init_from
    ranks = next((event["ranks"] for event in of_kind(view.events, "session")), None)
    if ranks is None:  # it has not trained yet, and the default batch follows the ranks
        return
    fresh = replace(view, recipe=replace(new_recipe(asked, ranks=ranks), data=view.recipe.data))
    for path, (kept, _) in differing_settings([view, fresh]).items():
        yield f"the setting {path}", kept


def _data_left_out(pilot: Pilot, view: RunView) -> Iterator[tuple[str, object]]:
    asked, bare = asked_data(pilot.options), replace(view.recipe, data=StoredOptions())
    fresh = PrepOptions.of(new_options(bare, asked))
    for name, kept in given(PrepOptions.of(view.record.data.options)):
        is_inherited = view.record.init_from and name in _FROM_A_PARENT
        if getattr(asked, name) is None and getattr(fresh, name) != kept and not is_inherited:
            yield flag_name(name), shown(kept)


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
