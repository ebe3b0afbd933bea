"""Downloading metrics, weights and data from a mirror. Nothing counts until it is verified."""

import gzip
import zlib
from contextlib import closing, suppress
from pathlib import Path

from clanker.console.log import log
from clanker.data.folder import DATA_FORMAT, META_FILE, DataFolder, DataMeta
from clanker.errors import DamagedError
from clanker.hub_mirror.connection import Connection
from clanker.hub_mirror.layout import (
    DATA_PREFIX,
    PACKED_METRICS,
    Listing,
    Snapshot,
    kept_prefix,
    snapshot_for_reading,
    state_path,
)
from clanker.run_folder.checkpoint import RECIPE_FILE, Checkpoint
from clanker.run_folder.receiving import receive_checkpoint, receive_files
from clanker.run_folder.records import CheckpointRecord
from clanker.run_folder.run import METRICS_FILE, RunFolder
from clanker.serialization.manifest import write_file, write_manifest


def read_packed_metrics(listing: Listing, record: CheckpointRecord) -> bytes:
    path = state_path(record.id, PACKED_METRICS)
    try:
        return gzip.decompress(listing.read_with_retries(path))
    except (DamagedError, gzip.BadGzipFile, EOFError, zlib.error):
        log.warning("%s is missing or damaged, so the charts lack the steps before it.", path)
        return b""


def fetch_metrics(listing: Listing, record: CheckpointRecord, folder: RunFolder) -> None:
    if content := read_packed_metrics(listing, record):
        write_file(folder.path / METRICS_FILE, content)


def read_mirror(repo: str) -> tuple[CheckpointRecord, dict[str, bytes]]:
    """Its newest checkpoint's manifest, and by file name the recipe and the metrics up to it."""
    with closing(Connection(repo)) as connection:
        snapshot = snapshot_for_reading(connection)
        newest, state = snapshot.checkpoints[0], snapshot.state
        metrics = read_packed_metrics(state, newest)
        recipe = state.read_with_retries(state_path(newest.id, RECIPE_FILE))
    return newest, {METRICS_FILE: metrics, RECIPE_FILE: recipe}


def fetch_best(snapshot: Snapshot, folder: RunFolder) -> None:
    """Download the mirror's best weights, if they beat the disk's."""
    best = snapshot.best
    if best is not None and (best.val_nelbo or 0) < folder.best_score():
        path = folder.folder_for(best.counters.step, "best")
        folder.keep_only_best(_fetch_kept(snapshot, best, folder, path))


def fetch_finished(snapshot: Snapshot, folder: RunFolder) -> None:
    held = {checkpoint.record.id for checkpoint in folder.checkpoints("finished")}
    for record in snapshot.kept:
        if record.val_nelbo is None and record.id not in held:
            _fetch_kept(snapshot, record, folder, folder.finished_folder(record))


def _fetch_kept(
    snapshot: Snapshot, record: CheckpointRecord, folder: RunFolder, path: Path
) -> Checkpoint:
    for checkpoint in folder.checkpoints():
        if checkpoint.record.id == record.id:
            with suppress(DamagedError):
                checkpoint.verify(weights_only=True)
                return checkpoint.copy_weights(path, record.val_nelbo)
    return receive_checkpoint(record, path, snapshot.state.downloader(kept_prefix(record)))


def has_data(listing: Listing) -> bool:
    return DATA_PREFIX + META_FILE in listing.sizes


def fetch_data(listing: Listing, meta: DataMeta, path: Path) -> DataFolder:
    log.info("Downloading the data from %s.", listing.connection.repo)
    receive_files(meta.files, path, listing.downloader(DATA_PREFIX))
    write_manifest(path / META_FILE, meta, DATA_FORMAT)
    return DataFolder.open(path)
