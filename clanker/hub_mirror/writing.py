"""Writing to a mirror. Each job may be repeated, and deletes only what we wrote."""

import gzip
import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from clanker.console.log import log
from clanker.data.folder import META_FILE, DataFolder
from clanker.errors import ClankerError
from clanker.export.hf import hf_files
from clanker.hub_mirror.connection import Connection
from clanker.hub_mirror.layout import (
    DATA_PREFIX,
    INDEX_FILE,
    KEPT_FILE,
    KEPT_MANIFEST,
    MIRROR_FORMAT,
    OURS,
    PACKED_METRICS,
    STATE_FILE,
    Listing,
    MirrorIndex,
    Snapshot,
    fork_error,
    kept_prefix,
    other_run_error,
    state_path,
)
from clanker.model_loading.files import from_checkpoint
from clanker.run_folder.checkpoint import MANIFEST_FILE, Checkpoint
from clanker.run_folder.costs import merged_events, side_events
from clanker.run_folder.metrics import encode_event, lines_up_to
from clanker.run_folder.records import RUN_FORMAT, CheckpointRecord, MirrorTarget, is_finished
from clanker.run_folder.retention import records_to_keep
from clanker.run_folder.run import METRICS_FILE, RunFolder
from clanker.serialization.hashes import sha256_of_content, sha256_of_file
from clanker.serialization.manifest import encode_manifest

_TITLE = "clanker: "
_SQUASH_ABOVE_COMMITS = 20
_MOST_RETIRED = 64
_STAGED_ABOVE_BYTES = 20_000_000

Files = Mapping[str, Path | bytes]


def commit(listing: Listing, add: Files, delete: Sequence[str], title: str) -> None:
    """Large files go first, each with a deadline of its own. The last of `add` is written last."""
    with tempfile.TemporaryDirectory() as scratch:
        sources, unstaged_bytes = {}, 0
        for number, (path, source) in enumerate(add.items()):
            if isinstance(source, bytes):
                content, source = source, Path(scratch, str(number))
                source.write_bytes(content)
            sources[path], size_bytes = str(source.absolute()), source.stat().st_size
            if size_bytes > _STAGED_ABOVE_BYTES or listing.store == "bucket":
                call = (listing.store, "stage", path, sources[path])
                listing.connection.call(*call, size_bytes=size_bytes)
            else:
                unstaged_bytes += size_bytes
        arguments = (sources, list(delete), _TITLE + title, listing.revision)
        listing.connection.call(listing.store, "commit", *arguments, size_bytes=unstaged_bytes)


def probe(connection: Connection, store: str) -> None:
    """Check access by writing, reading and deleting: a read-only token can create a repo."""
    for each in dict.fromkeys(["repo", store]):
        connection.call(each, "create")
        path, content = f"{OURS}probe.txt", uuid.uuid4().hex.encode()
        commit(Listing(connection, each, {}), {path: content}, [], "check access")
        listing = Listing.of(connection, each)
        listing.read(path)
        commit(replace(listing, revision=None), {}, [path], "check access")
        if listing.public:
            log.warning("%s is public: anyone can read what is mirrored there.", connection.repo)


def check_access(target: MirrorTarget) -> None:
    with closing(Connection(target.repo)) as connection:
        connection.retrying(lambda: probe(connection, target.store), "Checking the mirror")


def upload(
    connection: Connection,
    target: MirrorTarget,
    checkpoint: Checkpoint,
    superseded: Collection[str] = (),
) -> tuple[set[str], bool]:
    """Returns the ids of the checkpoints that the mirror then holds, and whether it lacked this."""
    snapshot, record = Snapshot.take(connection, target.store), checkpoint.record
    others = [other for other in snapshot.checkpoints if other.id not in {*superseded, record.id}]
    for other in others:
        if other.run.id != record.run.id:
            raise other_run_error(target.repo, other)
        related = other.lineage.descends_from(record.lineage) and record.pre_decay
        if not (related or record.lineage.descends_from(other.lineage)):
            raise fork_error(target.repo, record, other)
    kept = {each.id for each in records_to_keep([record, *others])}
    kept |= _only_copies_of_finished(others, snapshot)
    add: dict[str, Path | bytes] = {}
    sizes = snapshot.state.sizes
    if not all(state_path(record.id, name) in sizes for name in [*record.files, MANIFEST_FILE]):
        add = {state_path(record.id, name): checkpoint.path / name for name in record.files}
        add[state_path(record.id, PACKED_METRICS)] = _packed_metrics(checkpoint)
        add[state_path(record.id, MANIFEST_FILE)] = encode_manifest(record, RUN_FORMAT)
    delete = _state_files_except(snapshot.state, kept)
    if add or delete:
        commit(snapshot.state, add, delete, f"step {checkpoint.step}")
    if snapshot.index.store != target.store:
        _switch_store(connection, snapshot.index, target)
    return kept, bool(add)


def _only_copies_of_finished(records: Sequence[CheckpointRecord], snapshot: Snapshot) -> set[str]:
    """A finished checkpoint is not deleted until its weights are among the kept ones."""
    safe = {record.weights_sha256 for record in snapshot.kept if record.val_nelbo is None}
    return {r.id for r in records if is_finished(r) and r.weights_sha256 not in safe}


def keep_weights(
    connection: Connection, target: MirrorTarget, weights: Sequence[Checkpoint], newest: Checkpoint
) -> None:
    """Add the finished weights and better best ones, and bring the newest metrics up to date."""
    snapshot = Snapshot.take(connection, target.store)
    best, held = snapshot.best, {kept_prefix(record) for record in snapshot.kept}
    add: dict[str, Path | bytes] = {}
    for checkpoint in weights:
        record, prefix = checkpoint.record, kept_prefix(checkpoint.record)
        is_best = record.val_nelbo is not None
        if prefix in held or (
            is_best and best and (best.val_nelbo or 0) <= (record.val_nelbo or 0)
        ):
            continue
        best = record if is_best else best
        add |= {prefix + name: checkpoint.path / name for name in record.files}
        add[prefix + KEPT_MANIFEST] = encode_manifest(record, RUN_FORMAT)
    if newest.record.id in (record.id for record in snapshot.checkpoints):
        add[state_path(newest.record.id, PACKED_METRICS)] = _packed_metrics(newest)
    beaten = [
        p for p in _best_files(snapshot.state) if best and not p.startswith(kept_prefix(best))
    ]
    if add or beaten:
        commit(snapshot.state, add, beaten, "keep the best and the finished weights")


def _best_files(listing: Listing) -> list[str]:
    return [
        path for path in listing.sizes if (m := KEPT_FILE.fullmatch(path)) and m["kind"] == "best"
    ]


def _packed_metrics(checkpoint: Checkpoint) -> bytes:
    folder = RunFolder(checkpoint.path.parent)
    metrics = b"".join(lines_up_to(folder.path / METRICS_FILE, checkpoint.step))
    # Those that came from the mirror stand in the metrics, and are not sent twice.
    beside = map(encode_event, merged_events(side_events(folder)))
    return gzip.compress(
        b"".join(line for line in beside if line not in metrics) + metrics, mtime=0
    )


def _switch_store(connection: Connection, index: MirrorIndex, target: MirrorTarget) -> None:
    """Point the mirror at the new store, which has a checkpoint by now, and empty the old one.

    Finished weights stay there, unless the new store has them.
    """
    content = encode_manifest(replace(index, store=target.store), MIRROR_FORMAT)
    commit(Listing.of(connection, "repo"), {INDEX_FILE: content}, [], f"use a {target.store}")
    old, new = Snapshot.take(connection, index.store), Snapshot.take(connection, target.store)
    staying = _only_copies_of_finished(old.checkpoints, old) - {r.id for r in new.checkpoints}
    if stale := _state_files_except(old.state, staying):
        commit(old.state, {}, stale, "remove the moved state")


def _state_files_except(listing: Listing, ids: Collection[str]) -> list[str]:
    return [
        path for path in listing.sizes if (m := STATE_FILE.fullmatch(path)) and m["id"] not in ids
    ]


def upload_data(connection: Connection, target: MirrorTarget, data_dir: Path) -> None:
    listing = Listing.of(connection, target.store)
    if DATA_PREFIX + META_FILE not in listing.sizes:
        names = [*DataFolder.open(data_dir).meta.files, META_FILE]
        commit(listing, {DATA_PREFIX + name: data_dir / name for name in names}, [], "add the data")


def publish(connection: Connection, target: MirrorTarget, checkpoint: Checkpoint) -> None:
    """Put the export at the repo's root. A file there that we did not write is left alone."""
    snapshot = Snapshot.take(connection, target.store)
    has_finished = any(map(is_finished, [*snapshot.checkpoints, *snapshot.kept]))
    if has_finished and snapshot.index.published and not is_finished(checkpoint.record):
        log.info("%s keeps its finished model until the run finishes again.", target.repo)
        return
    index, files = snapshot.index, hf_files(from_checkpoint(checkpoint))
    for name in sorted(files.keys() & snapshot.repo.sizes.keys()):
        edited = name == "README.md" and index.published.get(name) != sha256_of_content(
            snapshot.repo.read(name)
        )
        if edited:
            del files[name]
        elif name not in index.published:
            log.warning("%s has a %s of its own, so no weights are published.", target.repo, name)
            return
    known = {checkpoint.path / name: file.sha256 for name, file in checkpoint.record.files.items()}
    hashes = {
        name: sha256_of_content(source)
        if isinstance(source, bytes)
        else known.get(source) or sha256_of_file(source)
        for name, source in files.items()
    }
    if hashes != index.published:
        retired = (*index.retired, *index.published.values())[-_MOST_RETIRED:]
        content = encode_manifest(MirrorIndex(target.store, hashes, retired), MIRROR_FORMAT)
        changed = {name: files[name] for name in files if hashes[name] != index.published.get(name)}
        commit(
            snapshot.repo, {**changed, INDEX_FILE: content}, [], f"publish step {checkpoint.step}"
        )


def _is_ours(path: str) -> bool:
    return bool(STATE_FILE.fullmatch(path) or KEPT_FILE.fullmatch(path))


def free_space(connection: Connection, target: MirrorTarget) -> None:
    """Free our deleted files, which a repo goes on counting. The Hub frees by hash, not path."""
    try:
        large_files = connection.call("repo", "large_files")
        snapshot = Snapshot.take(connection, target.store)
        live = {*snapshot.repo.hashes, *snapshot.index.published.values()}
        records = [*snapshot.checkpoints, *snapshot.kept]
        live |= {file.sha256 for record in records for file in record.files.values()}
        dead = [
            digest
            for digest, name in large_files
            if digest not in live
            and (
                digest in snapshot.index.retired
                or (_is_ours(name or "") and name not in snapshot.repo.sizes)
            )
        ]
        if dead:
            connection.call("repo", "free", dead)
        titles = connection.call("repo", "titles")
        all_ours = all(title.startswith(_TITLE) or title == "initial commit" for title in titles)
        if all_ours and len(titles) > _SQUASH_ABOVE_COMMITS:
            connection.call("repo", "squash", _TITLE + "squash the history")
    except ClankerError as error:
        log.warning("Old files in %s are not freed yet (%s).", target.repo, error)
