"""A run's parent: finding it again by its hash, and what the run takes from it."""

from pathlib import Path

from clanker.console.log import log
from clanker.data.folder import DataFolder
from clanker.errors import UsageError
from clanker.model_loading.files import ModelFiles, open_model, open_parent, pin_model_name
from clanker.model_loading.hf_config import CONFIG_FILE
from clanker.run_control.request import RunPlan
from clanker.run_folder.lookup import find_path, is_hub_id
from clanker.run_folder.records import RunRecord

_MOVED = "Give --init-from the place of the model that this run began from."
_NOT_NEEDED = "Leave the option out to go on, or start another run."


def find_parent(
    run: RunRecord, given: str | None = None, *, is_needed: bool = True
) -> ModelFiles | None:
    """The model that a run began from, if it is needed. `given` must name that model."""
    if run.init_from is None or run.parent is None:  # version 0.1 kept no hash
        if given and Path(given).name != Path(run.init_from or "").name:
            raise UsageError(
                f"--init-from is {given}, but this run began from {run.init_from or 'scratch'}. "
                f"{_NOT_NEEDED}"
            )
        return open_model(run.init_from) if run.init_from and is_needed else None
    if is_needed:
        return open_parent(given or run.init_from, run.parent, _MOVED)
    if given and _must_be_checked(given, run.init_from):
        open_parent(given, run.parent, _NOT_NEEDED)
    return None


def _must_be_checked(given: str, stored: str) -> bool:
    """The first command must still resume a run whose parent is gone, or has trained on."""
    path = find_path(given)
    if pin_model_name(given) == stored:
        return (path / CONFIG_FILE).exists()
    return path.exists() or is_hub_id(given) or path.name != Path(stored).name


def start_id_of(plan: RunPlan, data: DataFolder) -> int | None:
    """The token before a new run's prompts: its documents' own, unless its parent stays as is."""
    own = data.meta.start_id
    if plan.source is None:
        return own
    parents = plan.source.start_id()
    if parents is not None and own is None:
        log.warning(
            "%s begins a text with a start token, and the documents in %s lack it. Prepare them "
            "again in a new folder, to train on text as the parent knows it.",
            *(plan.source.name, data.path),
        )
    return parents if plan.recipe.freezes_parent and not plan.recipe.lora_rank else own
