"""Whether a sweep's pilots compare: they may differ only in what the sweep varies.

A pilot's settings are compared with the command's before anything is spent. They are also compared
with the other pilots', since a parent's shape and a machine's number of GPUs are not options.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from clanker.data.options import PrepOptions
from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError
from clanker.launch.checks import asked_data
from clanker.launch.data import changed_options, new_options, shown
from clanker.options import flag_name, given
from clanker.prep import specs
from clanker.recipe.resolve import new_recipe, with_options
from clanker.run_control.view import RunView, differing_settings, settings_of
from clanker.run_folder.lookup import is_hub_id
from clanker.run_folder.metrics import of_kind
from clanker.serialization.tables import Table
from clanker.sweeps.pilots import Pilot

_TABLES_WITHOUT_DERIVED_FIELDS = ("optimizer.", "schedule.")
_FROM_A_PARENT = ("tokenizer", "tokenizer_kind", "vocab_size")
_ANOTHER_SWEEP = "give the sweep another name with --run"

Begun = Sequence[tuple[Pilot, RunView]]  # the pilots that have a run, each with its run


def check_command(begun: Begun, *, with_defaults: bool) -> None:
    """Refuse a command that would not train the earlier pilots as they were trained.

    An option that is left out counts only `with_defaults`: when a new pilot is about to get them.
    """
    for pilot, view in begun:
        kept = {**view.settings, "--init-from": view.record.init_from, **_data_flags(view)}
        asked = _training_settings(pilot, view, with_defaults)
        asked |= _data_flags(view) | _changed_data_flags(pilot, view, with_defaults)
        for name, (new, old) in differing_settings([asked, kept]).items():
            raise _mismatch(f"With this command {name} is {shown(new)}", pilot, shown(old))


def check_text(pilot: Pilot, view: RunView) -> None:
    """Refuse local text that is not what this pilot was trained on. It reads all of it."""
    meta, asked = view.record.data, specs.absolute(asked_data(pilot.options))
    for spec in filter(specs.is_local, specs.specs_of(asked.stored())):
        try:
            digest = specs.list_files(spec, meta.options.suffix).digest()
        except UsageError:  # it is on Modal's volume, or gone, and the tokens may not be
            continue
        if digest not in meta.pins.values():
            raise _mismatch(f"The text is now that of {spec}", pilot, "other text")


def check_alike(begun: Begun) -> None:
    """Refuse pilots that differ in something that their varied values cannot account for."""
    for pair in itertools.combinations(begun, 2):
        (first, one), (second, other) = pair
        apart = list(differing_settings([_origins(one), _origins(other)]))
        if _shaping_values(first) == _shaping_values(second):
            apart += unvaried_settings(pair)
        if apart:
            raise UsageError(
                f"The pilots {first.name} and {second.name} differ in {', '.join(apart)}, which "
                "this sweep does not vary, so their scores do not compare. Delete the one that "
                f"you do not want, or {_ANOTHER_SWEEP}."
            )


def unvaried_settings(begun: Begun) -> list[str]:
    """Those in which the pilots differ, apart from the seed and the data's options."""
    varied = {"seed", *(path for pilot, _ in begun for path in pilot.varied)}
    paths = differing_settings([view.settings for _, view in begun])
    return [path for path in paths if path not in varied and not path.startswith("data.")]


def _mismatch(asked: str, pilot: Pilot, kept: str) -> UsageError:
    return UsageError(
        f"{asked}, but the earlier pilot {pilot.name} has {kept}, so their scores would not "
        f"compare. Give the options that the sweep began with, or {_ANOTHER_SWEEP}."
    )


def _training_settings(pilot: Pilot, view: RunView, with_defaults: bool) -> Table:
    """As the command would have them. What cannot be known yet is taken from the pilot's run."""
    asked, parent = pilot.options.train.recipe, view.record.init_from
    ranks = next((event["ranks"] for event in of_kind(view.events, "session")), None)
    # A parent decides the shape, and the number of ranks the default batch.
    if with_defaults and ranks and not (asked.init_from or parent):
        recipe = replace(new_recipe(asked, ranks=ranks), data=view.recipe.data)
    else:
        recipe = with_options(view.recipe, asked)
    if asked.parent_model is None:
        parent = None if with_defaults else parent
    elif parent is None or (is_hub_id(asked.parent_model) and is_hub_id(parent)):
        parent = asked.parent_model  # a folder may have moved, so its path is not compared
    return {**settings_of(recipe, pilot.options.train.budget.chosen()), "--init-from": parent}


def _data_flags(view: RunView) -> Table:
    kept = given(PrepOptions.of(view.record.data.options))
    return {flag_name(name): value for name, value in kept}


def _changed_data_flags(pilot: Pilot, view: RunView, with_defaults: bool) -> Table:
    asked, meta = asked_data(pilot.options), view.record.data
    changed = changed_options(meta, asked)
    if with_defaults:
        defaults = PrepOptions.of(new_options(replace(view.recipe, data=StoredOptions()), asked))
        for name, _ in given(PrepOptions.of(meta.options)):
            is_inherited = view.record.init_from and name in _FROM_A_PARENT
            if getattr(asked, name) is None and not is_inherited:
                changed[name] = getattr(defaults, name)
    return {flag_name(name): value for name, value in changed.items()}


def _origins(view: RunView) -> Table:
    parent, data = view.record.parent, view.record.data
    return {"their parent": parent and parent.sha256, "their data": data.fingerprint}


def _shaping_values(pilot: Pilot) -> dict[str, str]:
    """The varied values from which the defaults of other fields may follow."""
    pairs = pilot.varied.items()
    return {path: v for path, v in pairs if not path.startswith(_TABLES_WITHOUT_DERIVED_FIELDS)}
