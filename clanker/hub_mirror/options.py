"""The options of the mirror."""

from dataclasses import dataclass
from typing import Literal

import click

from clanker.errors import UsageError
from clanker.hub_client.client import REPO_ID
from clanker.options import FiniteRange, flag, option
from clanker.run_folder.records import MirrorTarget

NO_MIRROR = "none"  # as --hf-repo, it turns a remembered mirror off


@dataclass(frozen=True)
class MirrorOptions:
    HEADING = "The mirror on the Hugging Face Hub"

    hf_repo: str | None = option(
        "Mirror the run to this private Hugging Face repo. Remembered until `--hf-repo none`.",
        metavar="YOU/NAME",
    )
    hf_store: Literal["repo", "bucket"] | None = option(
        "Keep the resumable state in the repo, or in a storage bucket of that name. Remembered.",
        click.Choice(["repo", "bucket"]),
        if_unset="repo",
    )
    mirror_data: bool | None = flag("Mirror the tokens too. Remembered.")
    mirror_minutes: float = option(
        "Minimum minutes between uploads.", FiniteRange(min=0), default=30
    )
    prefer: str | None = option(
        "Which copy to resume from, when a run has forked.", click.Choice(["disk", "mirror"])
    )

    @property
    def repo(self) -> str | None:
        """The repo that --hf-repo names, if it names one."""
        return None if self.hf_repo == NO_MIRROR else self.hf_repo

    def check(self) -> None:
        if self.repo is not None and not REPO_ID.fullmatch(self.repo):
            raise UsageError(f"--hf-repo {self.repo} does not name a repo. Write it as you/name.")

    def target(self, stored: MirrorTarget | None) -> MirrorTarget | None:
        """The mirror that these options ask for, given the one that the run remembers."""
        if self.hf_repo is not None and (stored is None or stored.repo != self.repo):
            stored = MirrorTarget(self.repo) if self.repo else None
        if stored is None:
            return None
        store = self.hf_store or stored.store
        return MirrorTarget(stored.repo, store, stored.data or bool(self.mirror_data))
