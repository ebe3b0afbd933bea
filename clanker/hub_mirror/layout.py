"""What a mirror holds, and reading it.

clanker/mirror.json     where the state is, and which files at the root are ours
clanker/state/ID/       a checkpoint, with the metrics up to it      }
clanker/kept/KIND-ID/   the best weights, and finished ones          } in the repo, or the bucket
clanker/data/           the tokens, if they travel                   }
"""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from clanker.errors import DamagedError, UsageError
from clanker.hub_client.failures import HubRefusedError, HubUnavailableError
from clanker.hub_mirror.connection import Connection
from clanker.run_folder.checkpoint import MANIFEST_FILE
from clanker.run_folder.receiving import Download
from clanker.run_folder.records import RUN_FORMAT, CheckpointRecord, newest_first
from clanker.serialization.manifest import decode_manifest

MIRROR_FORMAT = 1
OURS = "clanker/"
INDEX_FILE = f"{OURS}mirror.json"
DATA_PREFIX = f"{OURS}data/"
PACKED_METRICS = "metrics.jsonl.gz"  # compressed files are stored as large ones, which can be freed
STATE_FILE = re.compile(
    rf"{OURS}state/(?P<id>\d{{6,}}-[0-9a-f]{{8}})/"
    r"((weights|optimizer|answers)-\d+\.safetensors|(manifest|tokenizer|chat)\.json|recipe\.toml|metrics\.jsonl\.gz)"
)
KEPT_MANIFEST = f"kept-{MANIFEST_FILE}"
KEPT_FILE = re.compile(
    rf"(?P<prefix>{OURS}kept/(?P<kind>best|finished)-\d{{6,}}-[0-9a-f]{{8}}/)"
    r"(weights-\d+\.safetensors|(kept-manifest|tokenizer|chat)\.json|recipe\.toml)"
)
_CHANGED = "the mirror changed while it was read"


def kept_prefix(record: CheckpointRecord) -> str:
    kind = "finished" if record.val_nelbo is None else "best"
    return f"{OURS}kept/{kind}-{record.id}/"


def state_path(checkpoint_id: str, name: str) -> str:
    return f"{OURS}state/{checkpoint_id}/{name}"


@dataclass(frozen=True)
class MirrorIndex:
    store: Literal["repo", "bucket"] = "repo"
    published: dict[str, str] = field(default_factory=dict)  # our root files, and their hashes
    retired: tuple[str, ...] = ()  # hashes of earlier ones, whose space may be freed


@dataclass(frozen=True)
class Listing:
    """One store at one moment. A squash of the repo's history takes that revision away."""

    connection: Connection
    store: str
    sizes: dict[str, int]
    revision: str | None = None
    public: bool = False
    hashes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, connection: Connection, store: str) -> "Listing":
        try:
            return cls(connection, store, **connection.call(store, "list"))
        except HubRefusedError as error:
            if "RevisionNotFoundError" in error.detail:
                raise HubUnavailableError(_CHANGED) from None
            raise

    def read(self, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            self.download(path, Path(scratch, "file"))
            return Path(scratch, "file").read_bytes()

    def read_with_retries(self, path: str) -> bytes:
        return self.connection.retrying(lambda: self.read(path), f"Reading {path}")

    def download(self, path: str, to: Path) -> None:
        """If this revision no longer gives the file, it comes from the newest."""
        if path not in self.sizes:
            raise DamagedError(f"{path} is missing from the mirror {self.connection.repo}.")
        arguments = (path, self.revision, str(to.absolute()))
        try:
            self.connection.call(self.store, "download", *arguments, size_bytes=self.sizes[path])
        except HubRefusedError as error:
            if error.status != 404:
                raise
            newest = Listing.of(self.connection, self.store)
            if newest.revision == self.revision:
                raise DamagedError(f"{path} is missing from the mirror.") from None
            newest.download(path, to)

    def downloader(self, prefix: str) -> Download:
        """For the files under `prefix`, with retries."""

        def download(name: str, to: Path) -> None:
            self.connection.retrying(lambda: self.download(prefix + name, to), f"Getting {name}")

        return download


@dataclass(frozen=True)
class Snapshot:
    repo: Listing
    state: Listing  # the same, unless the state is in a bucket
    index: MirrorIndex
    checkpoints: list[CheckpointRecord]  # newest first
    problems: list[str]  # about manifests that cannot be read
    kept: list[CheckpointRecord]  # weights without the optimizer's state

    @property
    def best(self) -> CheckpointRecord | None:
        scored = (record for record in self.kept if record.val_nelbo is not None)
        return min(scored, key=lambda record: record.val_nelbo or 0.0, default=None)

    @classmethod
    def take(cls, connection: Connection, store: str | None = None) -> "Snapshot":
        """Without `store`, the state is looked for where the mirror says that it is."""
        repo = Listing.of(connection, "repo")
        index = MirrorIndex()
        if INDEX_FILE in repo.sizes:
            where = f"{INDEX_FILE} in {connection.repo}"
            index = decode_manifest(repo.read(INDEX_FILE), MirrorIndex, MIRROR_FORMAT, where)
        state = repo if (store or index.store) == "repo" else Listing.of(connection, "bucket")
        problems: list[str] = []
        checkpoints = _read_manifests(state, STATE_FILE, problems)
        return cls(repo, state, index, checkpoints, problems, _read_manifests(state, KEPT_FILE, []))


def _read_manifests(
    listing: Listing, pattern: re.Pattern[str], problems: list[str]
) -> list[CheckpointRecord]:
    """Newest first. One that cannot be read is added to `problems`."""
    records = []
    for path in listing.sizes:
        if pattern.fullmatch(path) and path.endswith(MANIFEST_FILE):
            try:
                content = listing.read(path)
            except DamagedError:
                raise HubUnavailableError(_CHANGED) from None
            try:
                records.append(decode_manifest(content, CheckpointRecord, RUN_FORMAT, path))
            except DamagedError as error:
                problems.append(f"In the mirror, {error}")
    return newest_first(records)


def snapshot_for_reading(connection: Connection) -> Snapshot:
    snapshot = connection.retrying(lambda: Snapshot.take(connection), f"Reading {connection.repo}")
    if not snapshot.checkpoints:
        raise UsageError(" ".join([*snapshot.problems, f"{connection.repo} holds no checkpoint."]))
    return snapshot


class ConflictError(UsageError):
    """The mirror holds work that this disk's does not descend from. No retry can help."""


def other_run_error(repo: str, theirs: CheckpointRecord) -> ConflictError:
    return ConflictError(
        f"{repo} mirrors another run ({theirs.run.name}, at step {theirs.counters.step}), and one "
        "repo holds one run. Choose another --hf-repo, or go on with that run in an empty folder."
    )


def fork_error(repo: str, ours: CheckpointRecord, theirs: CheckpointRecord) -> ConflictError:
    return ConflictError(
        f"The run has forked: this disk has step {ours.counters.step}, and {repo} has step "
        f"{theirs.counters.step} from another machine. Choose one with --prefer disk, which "
        "replaces the mirror's checkpoints, or --prefer mirror, which sets the disk's aside."
    )
