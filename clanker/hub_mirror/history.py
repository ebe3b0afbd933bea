"""A run's checkpoints, on disk and in its mirror, as one line of descent.

A run never starts over silently, never mixes with another, and never picks a side of a fork.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from clanker.console.log import log
from clanker.data.options import BUILTIN_SOURCE
from clanker.errors import ClankerError, DamagedError, UsageError
from clanker.hub_client.failures import HubUnavailableError
from clanker.hub_mirror import fetching, writing
from clanker.hub_mirror.connection import Connection
from clanker.hub_mirror.layout import Listing, Snapshot, fork_error, other_run_error, state_path
from clanker.hub_mirror.options import MirrorOptions
from clanker.recipe.files import parse_recipe
from clanker.recipe.schema import Recipe
from clanker.run_folder.checkpoint import RECIPE_FILE, Checkpoint, remove_checkpoint
from clanker.run_folder.receiving import receive_checkpoint
from clanker.run_folder.records import (
    CheckpointRecord,
    Lineage,
    MirrorTarget,
    RunRecord,
    newest_first,
)
from clanker.run_folder.run import RunFolder
from clanker.serialization.hashes import sha256_of_content
from clanker.system.disk import move_scratch_if_full


@contextmanager
def open_history(
    folder: RunFolder, options: MirrorOptions, name: str | None = None
) -> Iterator["History"]:
    history = History(folder, options)
    if history.target is None:
        yield history
        return
    move_scratch_if_full()
    with closing(Connection(history.target.repo, show_bars=True)) as connection:
        history.compare_with_mirror(connection, name)
        yield history


class History:
    def __init__(self, folder: RunFolder, options: MirrorOptions) -> None:
        options.check()
        self.folder, self._options = folder, options
        self.record = folder.record()
        self.snapshot: Snapshot | None = None
        self.superseded: frozenset[str] = frozenset()
        self._local = folder.checkpoints()
        self._remote: list[CheckpointRecord] = []
        self._problems = folder.damaged_manifests()
        self.target = self._choose_target()
        for checkpoint in self._local:
            if self.record is not None and checkpoint.record.run.id != self.record.id:
                raise UsageError(f"{checkpoint.path} belongs to another run. Move it away.")

    @property
    def newest(self) -> CheckpointRecord | None:
        """The newest checkpoint's manifest. Its files are not verified yet."""
        return next(iter(self._records()), None)

    @property
    def head(self) -> Lineage:
        return self.newest.lineage if self.newest else Lineage()

    def target_for(self, record: RunRecord) -> MirrorTarget | None:
        """The run's mirror. builtin:python differs between machines, so its tokens go there too."""
        if self.target and BUILTIN_SOURCE in (record.data.options.source or ()):
            return replace(self.target, data=True)
        return self.target

    def compare_with_mirror(self, connection: Connection, name: str | None) -> None:
        assert self.target is not None
        repo, store = self.target.repo, self.target.store

        def look() -> Snapshot:
            writing.probe(connection, store)
            return Snapshot.take(connection)

        try:
            self.snapshot = snapshot = connection.retrying(look, f"Reaching the mirror {repo}")
        except HubUnavailableError as error:
            if not self._local:
                raise ClankerError(
                    f"{error} It may hold this run, which is therefore not started anew."
                ) from None
            log.warning("%s Going on from this disk.", error)
            return
        self._problems += snapshot.problems
        if not snapshot.checkpoints:
            return
        theirs = snapshot.checkpoints[0]
        self._remote = snapshot.checkpoints
        if self._local:
            if self._local[0].record.run.id != theirs.run.id:
                raise other_run_error(repo, theirs)
            self._settle_fork(self._local[0], theirs)
        elif name not in (None, theirs.run.name):
            raise other_run_error(repo, theirs)
        if self._remote and (not self._local or self.head != self._local[0].record.lineage):
            data_dir = self.record.data_dir if self.record else theirs.run.data_dir
            self.record = replace(theirs.run, data_dir=data_dir)
        if not (self._options.hf_store or self._remembers()):
            store = snapshot.index.store
        self.target = MirrorTarget(
            repo, store, self.target.data or fetching.has_data(snapshot.state)
        )

    def recipe(self) -> Recipe:
        """A checkpoint's copy is verified, so it comes before the run folder's."""
        content = self.small_file(RECIPE_FILE)
        if content is None and self.newest is None:
            with suppress(FileNotFoundError):
                content = (self.folder.path / RECIPE_FILE).read_bytes()
        if content is None:
            raise DamagedError(f"Every {RECIPE_FILE} of {self.folder.path} is missing or damaged.")
        return parse_recipe(content, f"{self.folder.path / RECIPE_FILE}")

    def small_file(self, name: str) -> bytes | None:
        for record in self._records():
            for content in self._copies(record, name):
                if sha256_of_content(content) == record.files[name].sha256:
                    return content
        return None

    def newest_good(self) -> Checkpoint | None:
        """The newest checkpoint that verifies, downloaded if need be. None for a new run."""
        problems = list(self._problems)
        for problem in problems:
            log.warning("%s That checkpoint is skipped.", problem)
        checkpoint = self._first_intact(self._records(), problems, with_metrics=True)
        if checkpoint is None and problems:
            raise DamagedError(
                f"No checkpoint of {self.folder.path} is intact, and the run is not started over. "
                f"{problems[0]} Restore that file, or start another run."
            )
        return checkpoint

    def go_back(self, suits: Callable[[CheckpointRecord], bool]) -> Checkpoint | None:
        """The newest earlier checkpoint that `suits` and verifies, downloaded if need be."""
        return self._first_intact(list(filter(suits, self._records())), [], with_metrics=False)

    def fetch_best(self) -> None:
        """So that the best weights on this disk are the best of the whole run."""
        if self.snapshot is not None and self._remote:
            try:
                fetching.fetch_best(self.snapshot, self.folder)
            except ClankerError as error:
                log.warning("The best weights stay in the mirror only. %s", error)

    def _first_intact(
        self, records: list[CheckpointRecord], problems: list[str], with_metrics: bool
    ) -> Checkpoint | None:
        for record in records:
            for get in (self._from_disk, partial(self._from_mirror, with_metrics=with_metrics)):
                try:
                    if (checkpoint := get(record)) is not None:
                        return checkpoint
                except DamagedError as error:
                    log.warning("%s That checkpoint is skipped.", error)
                    problems.append(str(error))
        return None

    def _records(self) -> list[CheckpointRecord]:
        everywhere = (*self._remote, *(checkpoint.record for checkpoint in self._local))
        records = newest_first({record.id: record for record in everywhere}.values())
        return [record for record in records if not records[0].has_rolled_back(record)]

    def _copies(self, record: CheckpointRecord, name: str) -> Iterator[bytes]:
        if checkpoint := self._on_disk(record):
            with suppress(OSError):
                yield (checkpoint.path / name).read_bytes()
        if state := self._in_mirror(record):
            with suppress(DamagedError):
                yield state.read_with_retries(state_path(record.id, name))

    def _on_disk(self, record: CheckpointRecord) -> Checkpoint | None:
        return next((c for c in self._local if c.record.id == record.id), None)

    def _in_mirror(self, record: CheckpointRecord) -> Listing | None:
        is_there = record.id in (other.id for other in self._remote)
        return self.snapshot.state if self.snapshot and is_there else None

    def _from_disk(self, record: CheckpointRecord) -> Checkpoint | None:
        if checkpoint := self._on_disk(record):
            checkpoint.verify()
        return checkpoint

    def _from_mirror(self, record: CheckpointRecord, with_metrics: bool) -> Checkpoint | None:
        if (state := self._in_mirror(record)) is None:
            return None
        if with_metrics:
            fetching.fetch_metrics(state, record, self.folder)
        download = state.downloader(state_path(record.id, ""))
        return receive_checkpoint(record, self.folder.folder_for(record.counters.step), download)

    def _remembers(self) -> bool:
        stored = self.folder.record()
        return bool(
            stored and stored.mirror and self.target and stored.mirror.repo == self.target.repo
        )

    def _choose_target(self) -> MirrorTarget | None:
        options, stored = self._options, self.record.mirror if self.record else None
        if not (options.hf_repo or stored) and (options.hf_store or options.mirror_data):
            raise UsageError("--hf-store and --mirror-data need a mirror: add --hf-repo.")
        return options.target(stored)

    def _settle_fork(self, ours: Checkpoint, theirs: CheckpointRecord) -> None:
        lineage = ours.record.lineage
        if not lineage.has_forked_from(theirs.lineage):
            return
        if self._options.prefer == "disk":
            apart = [record for record in self._remote if not lineage.descends_from(record.lineage)]
            self.superseded = frozenset(record.id for record in apart)
            self._remote = []
        elif self._options.prefer == "mirror":
            aside = ours.copy_weights(self.folder.folder_for(ours.step, "forked"))
            log.info("The weights of this disk's side stay in %s.", aside.path)
            for checkpoint in self._local + self.folder.checkpoints("best"):
                if not theirs.lineage.descends_from(checkpoint.record.lineage):
                    remove_checkpoint(checkpoint.path)
            self._local = self.folder.checkpoints()
        else:
            raise fork_error(self.target.repo if self.target else "", ours.record, theirs)
