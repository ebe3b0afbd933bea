"""Prep from end to end: sources in, a finished data folder out.

In order: `first_pass` (a preview, the validation split, the tokenizer), the shards, meta.json last.
"""

import math
import os
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock, Timeout

from clanker.console.log import log
from clanker.data.chat_format import CHAT_FILE, ChatFormat
from clanker.data.folder import DATA_FORMAT, META_FILE, TOKENIZER_FILE, DataFolder, DataMeta, Split
from clanker.data.stored_options import StoredOptions, token_bytes
from clanker.data.tokenizer import Tokenizer
from clanker.errors import DamagedError, UsageError
from clanker.prep import specs
from clanker.prep.encoder import EncodersDifferError, NoChatFormatError
from clanker.prep.first_pass import first_pass
from clanker.prep.mixture import Mixture
from clanker.prep.preview import stored_previews
from clanker.prep.shard_writer import Remainder, write_shards
from clanker.prep.sources import Source, open_local
from clanker.prep.summary import show_findings, summarize
from clanker.prep.vocabulary import adopt_tokenizer, locate_tokenizer
from clanker.prep.workspace import PrepState, Workspace, other_options_error
from clanker.serialization.hashes import sha256_of_table
from clanker.serialization.manifest import FileRecord, write_manifest
from clanker.system.disk import require_space

MIN_TRAIN_TOKENS = 256


@dataclass(frozen=True)
class PrepJob:
    options: StoredOptions  # with defaults filled in
    workers: int | None = None
    deadline: float | None = None
    pins: dict[str, str] = field(default_factory=dict)  # those already known
    tokenizer: Tokenizer | None = None  # a run's own, when its data is rebuilt
    chat: ChatFormat | None = None  # likewise
    expected: dict[str, FileRecord] | None = None  # stop at the first file that differs from these


def prepare(path: Path, job: PrepJob) -> DataFolder:
    """Make the folder, finish it, or find it finished."""
    job = replace(job, options=specs.absolute(job.options))
    if (finished := _finished(path, job)) is not None:
        return finished
    specs.check(job.options)
    job = replace(job, pins=job.pins or specs.local_pins(job.options))
    if job.workers:
        os.environ["RAYON_NUM_THREADS"] = str(job.workers)  # both encoders' pools
    with _locked(path):
        if (finished := _finished(path, job)) is not None:
            return finished
        workspace = Workspace(path, job.options, job.pins, job.expected)
        _build_with_restarts(workspace, job)
        workspace.remove_scratch()
    return DataFolder.open(path)


def estimate_bytes(options: StoredOptions) -> float:
    """The disk that a folder may need, judged from the options and the sources' sizes."""
    width = token_bytes(options.vocab_size or 2**17)
    if any(map(specs.is_hub, options.source or ())):
        return options.max_tokens * width
    listings = (specs.list_files(spec, options.suffix) for spec in options.source or ())
    files = [path for listing in listings for path in listing.files]
    return min(options.max_tokens, sum(path.stat().st_size for path in files) / 2) * width


def _locked(path: Path) -> AbstractContextManager[object]:
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. The data needs a folder.")
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock")
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another prep of %s.", path)
        return lock.acquire()


def _finished(path: Path, job: PrepJob) -> DataFolder | None:
    if not (path / META_FILE).exists():
        return None
    ours = (path / specs.STATE_FILE).exists()
    try:
        folder = DataFolder.open(path)
    except DamagedError:
        if ours:
            return None
        raise UsageError(
            f"{path / META_FILE} was not written by prep. Choose another --out-dir."
        ) from None
    options = replace(job.options, rules=folder.meta.options.rules)  # finished data never changes
    try:
        pins = job.pins or specs.local_pins(options)
    except UsageError:
        if options != folder.meta.options:
            raise
        pins = folder.meta.pins  # the text is gone, and not needed
    if specs.data_key(options, folder.meta.pins | pins) != folder.meta.key:
        raise other_options_error(path, folder.meta.options, options)
    try:
        folder.verify()
    except DamagedError:
        if not ours:
            raise
        log.warning("%s is damaged, and is made again.", path)
        return None
    if options.uses_legacy_rules and not job.options.uses_legacy_rules:
        log.info("%s was made by version 0.1's rules, and stays as it is.", path)
    show_findings(folder.meta.summary)
    return folder


def _build_with_restarts(workspace: Workspace, job: PrepJob) -> None:
    """Two discoveries, each made once at most, send prep back to its start."""
    while True:
        try:
            return _build(workspace, job)
        except EncodersDifferError:
            log.warning("fastokens gave other ids than `tokenizers`. Starting over without it.")
            holds_conversations = workspace.state.holds_conversations
            workspace.start_over(fast=False, holds_conversations=holds_conversations)
        except NoChatFormatError:
            log.warning("The data holds conversations. Starting over with a chat template.")
            workspace.start_over(fast=workspace.state.fast, holds_conversations=True)


def _given_tokenizer(
    workspace: Workspace, job: PrepJob
) -> tuple[Tokenizer | None, ChatFormat | None]:
    """The one of an earlier start, of the run, or of --tokenizer. None if one must be trained."""
    options = workspace.state.options
    if workspace.state.holdout is not None:
        return Tokenizer.load(workspace.path / TOKENIZER_FILE), workspace.state.chat
    if job.tokenizer is not None or not options.tokenizer:
        return job.tokenizer, job.chat
    path = locate_tokenizer(options.tokenizer)
    own = None if options.uses_legacy_rules else ChatFormat.beside(path)
    return adopt_tokenizer(str(path)), job.chat or own


def _build(workspace: Workspace, job: PrepJob) -> None:
    options = workspace.state.options
    tokenizer, chat = _given_tokenizer(workspace, job)
    opened = [
        _open(spec, "train", tokenizer, workspace, job.deadline) for spec in options.source or ()
    ]
    sources = [source for source, _ in opened]
    done_bytes = sum(file.size_bytes for file in workspace.state.files.values())
    needed = estimate_bytes(options) - done_bytes + sum(s.scratch_bytes() for s in sources)
    require_space(workspace.path, needed, "The data", "Free some, or lower --scale.")

    if workspace.state.holdout is None:
        val_sources = [validation for _, validation in opened if validation is not None]
        if options.val_source:
            val_sources = [_open(options.val_source, "val", tokenizer, workspace, job.deadline)[0]]
        encoder = first_pass(workspace, sources, val_sources, tokenizer, chat)
    else:
        assert tokenizer is not None
        show_findings(workspace.state.findings)
        encoder = workspace.encoder(tokenizer, chat)
    mixture = Mixture(sources, options, workspace.state.places)
    workers = job.workers or os.cpu_count() or 1
    remainder = write_shards(mixture, workspace, encoder, workers, job.deadline)
    if mixture.ran_out and not remainder.reached_limit:
        log.warning("%s ran out. To keep the weights, the others stop there too.", mixture.ran_out)
    write_meta(workspace, encoder.tokenizer, remainder, sources)


def _open(
    spec: str,
    split: Split,
    tokenizer: Tokenizer | None,
    workspace: Workspace,
    deadline: float | None,
) -> tuple[Source, Source | None]:
    if not specs.is_hub(spec):
        return open_local(spec, split, workspace.state.options, tokenizer)
    from clanker.prep.hub_source import HubSource

    source = HubSource(
        spec, split, workspace.state.pins.get(spec), workspace.scratch, deadline or math.inf
    )
    workspace.save(pins={**workspace.state.pins, spec: source.revision})
    return source, None


def write_meta(
    workspace: Workspace, tokenizer: Tokenizer, remainder: Remainder, sources: list[Source]
) -> None:
    """The last shard stays out of prep.json, so a larger --scale can go on from the one before."""
    if remainder.rows is not None and len(remainder.rows.tokens):
        workspace.add_shard("train", remainder.rows, tokenizer.vocab_size)
    state = workspace.state
    if state.train_tokens < MIN_TRAIN_TOKENS:
        raise UsageError(
            f"The corpus is too small to train on: {state.train_tokens} tokens are left beside "
            f"the validation text, and the minimum is {MIN_TRAIN_TOKENS}. Add more "
            f"{'prompts' if state.options.prompts else 'text'}."
        )
    hashes = {name: file.sha256 for name, file in state.files.items()}
    if not any(shard.conversations for shard in state.shards):
        hashes.pop(CHAT_FILE, None)  # it has decided no token
    meta = DataMeta(
        documents=sum(shard.documents for shard in state.shards),
        train_tokens=state.train_tokens,
        val_tokens=sum(shard.tokens for shard in state.shards if shard.split == "val"),
        vocab_size=tokenizer.vocab_size,
        eot_id=tokenizer.eot_id,
        mask_id=tokenizer.mask_id,
        fingerprint=sha256_of_table(hashes),
        options=state.options,
        shards=state.shards,
        files=state.files,
        key=specs.data_key(state.options, state.pins),
        pins=dict(sorted(state.pins.items())),
        chat=state.chat,
        start_id=tokenizer.start_id if state.options.uses_start_token else None,
    )
    skipped = _skipped(state, remainder, sources)
    summary = summarize(DataFolder(workspace.path, meta), tokenizer, skipped, remainder)
    meta = replace(meta, summary=summary | state.findings)
    write_manifest(workspace.path / META_FILE, meta, DATA_FORMAT)


def _skipped(state: PrepState, remainder: Remainder, sources: list[Source]) -> Counter[str]:
    skipped = remainder.read.skipped + remainder.skipped
    for source in sources:
        skipped.update({why: len(files) for why, files in source.left_out.items()})
    is_given = any(found.role == "val" for found in stored_previews(state.findings))
    held_out = 0 if is_given or state.options.val_source else state.shards[0].documents
    skipped["copies of validation documents"] = remainder.read.withheld - held_out
    return +skipped
