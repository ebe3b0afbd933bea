"""Downloads of models and of datasets' files, each with a deadline for its progress."""

import hashlib
import math
import os
from contextlib import closing
from pathlib import Path

from clanker.errors import ClankerError, UsageError
from clanker.hub_client.failures import HubRefusedError, HubUnavailableError
from clanker.hub_client.process import HubProcess

# For a launcher whose folders are on a network volume: a folder on the machine's own disk.
DOWNLOADS_VARIABLE = "_CLANKER_DOWNLOADS"


def download_folder(default: Path) -> Path:
    """Where the downloads go that would otherwise go to `default`, and are deleted after use."""
    if root := os.environ.get(DOWNLOADS_VARIABLE):
        return Path(root, hashlib.sha256(os.fsencode(default.absolute())).hexdigest()[:16])
    return default


def download_model(
    repo: str, patterns: list[str], revision: str | None = None, deadline: float = math.inf
) -> str:
    """The folder in the Hub's cache that holds those of a model's files which match.

    The folder's name is the commit that it holds, which `revision` can ask for again.
    """
    with closing(_downloader(deadline, show_bars=True)) as process:
        try:
            return process.retrying(
                lambda: process.call("hub", "snapshot", repo, patterns, revision),
                f"Downloading {repo}",
            )
        except HubRefusedError as error:
            if error.status is None:
                raise ClankerError(f"Downloading {repo} failed: {error}.") from None
            name = f"{repo} at revision {revision}" if revision else repo
            raise UsageError(
                f"{name} is not a path here, nor a model that you can read on the Hub. Check the "
                "name; for a private or gated model, accept its terms and run `hf auth login`."
            ) from None


def download_dataset_file(
    repo: str, name: str, revision: str, folder: Path, size_bytes: int, deadline: float = math.inf
) -> Path:
    """The file's path under `folder`. Raises HubRefusedError if it may not be read."""
    with closing(_downloader(deadline, show_bars=False)) as process:

        def download() -> Path:
            arguments = (repo, name, revision, str(folder.absolute()))
            path = Path(process.call("hub", "dataset_file", *arguments, size_bytes=size_bytes))
            if path.stat().st_size != size_bytes:
                path.unlink()
                raise HubUnavailableError("the file arrived incomplete")
            return path

        try:
            return process.retrying(download, f"Downloading {name}")
        except HubRefusedError as error:
            advice = " Run `hf auth login`, or set HF_TOKEN." if error.status in (401, 403) else ""
            message = f"Downloading {name} of {repo} failed: {error}.{advice}"
            raise HubRefusedError(message, error.status, error.detail) from None


def _downloader(deadline: float, *, show_bars: bool) -> HubProcess:
    process = HubProcess("clanker.hub_client", show_bars=show_bars)
    process.until = lambda: deadline
    return process
