"""A checkpoint that arrives from a mirror or a volume. Nothing counts until it is verified."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from clanker.console.log import format_bytes, log
from clanker.console.progress import progress_bar
from clanker.errors import DamagedError, UsageError
from clanker.run_folder.checkpoint import (
    MANIFEST_FILE,
    RECIPE_FILE,
    Checkpoint,
    begin_checkpoint,
    without_optimizer,
)
from clanker.run_folder.records import CheckpointRecord
from clanker.run_folder.run import METRICS_FILE, RunFolder
from clanker.serialization.manifest import FileRecord, verify_files, write_file

INCOMING_FOLDER = ".incoming"

Download = Callable[[str, Path], None]  # puts the file of that name at that path


def receive_files(files: Mapping[str, FileRecord], folder: Path, download: Download) -> None:
    """Files that an earlier attempt left whole are kept. A bad one is fetched a second time."""
    folder.mkdir(parents=True, exist_ok=True)
    done, total = 0, sum(file.size_bytes for file in files.values())
    with progress_bar("Downloading", "bytes") as advance:
        for name, file in files.items():
            if Path(name).name != name:
                raise DamagedError(f"A manifest lists {name!r}, which is outside its folder.")
            for attempts_left in (2, 1, 0):
                try:
                    verify_files(folder, files, [name])
                    break
                except DamagedError:
                    if not attempts_left:
                        raise DamagedError(f"The remote copy of {name} is damaged.") from None
                advance(done, total)
                download(name, folder / name)
            done += file.size_bytes


def receive_checkpoint(record: CheckpointRecord, path: Path, download: Download) -> Checkpoint:
    """Whatever is at `path` stays until its replacement is whole."""
    incoming = path.with_name(INCOMING_FOLDER)
    size = format_bytes(sum(file.size_bytes for file in record.files.values()))
    log.info("Downloading step %d (%s).", record.counters.step, size)
    receive_files(record.files, incoming, download)
    if path.name.startswith("step-"):
        RunFolder(path.parent).keep_if_finished(path)
    begin_checkpoint(path)
    for name in record.files:
        (incoming / name).replace(path / name)
    shutil.rmtree(incoming)
    return Checkpoint.commit(path, record)


def choose_step(records: Sequence[CheckpointRecord], step: int | None) -> CheckpointRecord:
    """`records` are newest first."""
    for record in records:
        if step in (None, record.counters.step):
            return record
    steps = ", ".join(str(record.counters.step) for record in records) or "none"
    raise UsageError(f"There is no checkpoint{f' of step {step}' if step else ''}. Kept: {steps}.")


def receive_weights(record: CheckpointRecord, out: Path, download: Download) -> Checkpoint:
    """`out` becomes a model. It may hold earlier weights of the same run, and nothing else."""
    record = without_optimizer(record)
    if (out / MANIFEST_FILE).exists():
        held = Checkpoint.open(out).record
        usable = held.run.id == record.run.id and held == without_optimizer(held)
    else:
        usable = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    if not usable:
        raise UsageError(f"{out} holds something else already. Give a new or empty folder.")
    incoming = out.resolve().with_name(f".{out.resolve().name}.incoming")
    receive_files(record.files, incoming, download)
    out.mkdir(exist_ok=True)
    for name in record.files:
        shutil.move(incoming / name, out / name)
    shutil.rmtree(incoming)
    return Checkpoint.commit(out, record)


def receive_run(
    record: CheckpointRecord, out: Path, download: Download, metrics: bytes, *, lock: bool = True
) -> Checkpoint:
    """`out` becomes a run that can be resumed, or is brought up to date."""
    folder = RunFolder(out)
    with folder.lock() if lock else nullcontext():
        stored, held = folder.record(), folder.checkpoints()
        ours = held[0].record.lineage if held else record.lineage
        is_another_run = stored is not None and stored.id != record.run.id
        if is_another_run or ours.has_forked_from(record.lineage):
            raise UsageError(
                f"{out} holds another run, or a fork of this one. Give another folder."
            )
        checkpoint = receive_checkpoint(record, folder.folder_for(record.counters.step), download)
        if record.lineage.descends_from(ours):
            run = replace(record.run, data_dir=(stored or record.run).data_dir)
            folder.establish(run, (checkpoint.path / RECIPE_FILE).read_bytes())
            if metrics:
                write_file(out / METRICS_FILE, metrics)
    return checkpoint
