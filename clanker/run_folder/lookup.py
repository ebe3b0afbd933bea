"""What a user means by the name of a run or a model."""

import difflib
from pathlib import Path

from clanker.hub_client.client import REPO_ID
from clanker.run_folder.run import RUN_FILE

RUNS_ROOT = Path("checkpoints")
SMOKE_FOLDER = ".smoke"  # beside the runs


def find_path(name: str) -> Path:
    """A bare name may be that of a run under checkpoints/, even if a folder of text shares it."""
    path = Path(name).expanduser()
    holds_a_model = (path / RUN_FILE).exists() or any(path.glob("*.safetensors"))
    is_bare = path.name == name
    named = (is_bare or not path.exists()) and (RUNS_ROOT / path).exists()
    return RUNS_ROOT / path if named and not holds_a_model else path


def is_hub_id(name: str) -> bool:
    """A mistyped path, whose folder is here, is not sent to the Hub."""
    path = find_path(name)
    local = path.exists() or path.parent.exists() or path.parent == RUNS_ROOT
    return not local and REPO_ID.fullmatch(name) is not None


def runs_in(root: Path) -> list[str]:
    return sorted(path.parent.name for path in root.glob(f"*/{RUN_FILE}"))


def similar_runs(name: str) -> str:
    """A sentence to follow the refusal of `name`, if any. A sweep's name finds its pilots."""
    runs, typed = runs_in(RUNS_ROOT), Path(name).name
    close = [run for run in runs if run.startswith(f"{typed}-")]
    close = close or difflib.get_close_matches(typed, runs, cutoff=0.5)
    return f" {RUNS_ROOT} has {', '.join(close)}." if close else ""
