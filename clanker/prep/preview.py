"""A look at a source before it is tokenized, so that the user sees what will be trained on."""

import random
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clanker.console.log import counted, log
from clanker.data.messages import Conversation
from clanker.data.stored_options import StoredOptions
from clanker.errors import UsageError
from clanker.prep.file_scan import LEFT_OUT, FileScan, excerpt, parts_left_out
from clanker.prep.formats import RECORD_SUFFIXES, suffix_of
from clanker.prep.sources import Document, Source, some_names
from clanker.serialization.tables import Table, from_table

_CHARS = 4_000_000
_FILES_FOR_FIELDS = 30  # after those characters, so many more files show only what they choose
_START_CHARS = 160
_MAX_NOTICES = 3


@dataclass(frozen=True)
class Preview:
    """Stored in meta.json's summary, under `sources`."""

    source: str
    role: str  # "train" or "val"
    files: int
    read: tuple[str, ...]  # what is taken from them: each different choice, in words
    documents: int
    is_estimate: bool  # of `documents`, where only a part of the source was looked at
    typical_length: int  # the median
    unit: str  # of that length
    start: str  # of a document of about that length
    conversations: bool
    split: str | None = None  # the source's own name for it
    left_out: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


def preview(source: Source, role: str, options: StoredOptions) -> tuple[Preview, list[Document]]:
    """Also returns the documents that were looked at."""
    parts = list(range(len(source.names))) if source.spread_sample else [0]
    random.Random(0).shuffle(parts)
    documents: list[Document] = []
    scans, chars, bytes_read = [], 0, 0.0
    while parts and chars < _CHARS:
        part = parts.pop()
        scans.append(scan := FileScan(source.names[part], options))
        share = 1.0
        for document in source.documents(part, scan):
            documents.append(document)
            if (chars := chars + len(document)) >= _CHARS:
                share = scan.share_read()
                break
        bytes_read += share * source.sizes_bytes[part]
    with_fields = [part for part in parts if suffix_of(source.names[part]) in RECORD_SUFFIXES]
    for part in with_fields[:_FILES_FOR_FIELDS]:
        scans.append(scan := FileScan(source.names[part], options))
        next(source.documents(part, scan), None)
    if not documents and source.spread_sample:
        raise UsageError(f"{source.spec} holds too little text: it has no document.{_why(scans)}")
    is_estimate = chars >= _CHARS or len(scans) < len(source.names)
    scale = sum(source.sizes_bytes) / max(bytes_read, 1) if is_estimate else 1
    length = statistics.median_high(list(map(len, documents)) or [0])
    typical = next((document for document in documents if len(document) == length), "")
    is_ids = isinstance(typical, np.ndarray)
    choices = (", ".join([each.choice, *each.remarks]) for each in scans if each.choice)
    found = Preview(
        source=source.spec,
        role=role,
        files=len(source.names),
        read=tuple(dict.fromkeys(choices)),
        documents=round(len(documents) * scale),
        is_estimate=is_estimate,
        typical_length=length,
        unit="tokens" if is_ids else "characters",
        start=str(typical)[: _START_CHARS + 1],
        conversations=any(isinstance(document, Conversation) for document in documents),
        split=source.split,
        left_out=(
            *(f"{why}: {some_names(files)}" for why, files in source.left_out.items() if files),
            *filter(None, ["; ".join(parts_left_out(_skipped(scans)))]),
        ),
        notices=tuple(notice for each in scans for notice in each.notices)[:_MAX_NOTICES],
    )
    return found, documents


def describe_source(found: Preview) -> str:
    role = "Source" if found.role == "train" else "Validation source"
    split = f", split {found.split!r}" if found.split else ""
    files = f" ({found.files:,} files)" if found.files > 1 else ""
    about = "about " if found.is_estimate else ""
    noun = "conversation" if found.conversations else "document"
    lines = [
        f"{role} {found.source}{split}{files}: {'; '.join(found.read)}.",
        f"  {about}{counted(found.documents, noun)}, "
        f"typically of {found.typical_length:,} {found.unit}. "
        f"One starts {excerpt(found.start, _START_CHARS)}",
    ]
    return "\n".join(lines + [f"  Left out: {files}." for files in found.left_out])


def show(found: Preview) -> None:
    log.info("%s", describe_source(found))
    for notice in found.notices:
        log.warning("%s", notice)


def stored_previews(summary: Table) -> list[Preview]:
    return [from_table(Preview, table, "meta.json") for table in summary.get("sources", ())]


def describe_skipped(skipped: Mapping[str, int]) -> str:
    return "Skipped: " + ", ".join(f"{what} ({count:,})" for what, count in skipped.items()) + "."


def _skipped(scans: list[FileScan]) -> Counter[str]:
    return sum((each.skipped for each in scans), Counter[str]())


def _why(scans: list[FileScan]) -> str:
    skipped = {what: count for what, count in _skipped(scans).items() if LEFT_OUT not in what}
    return f" {describe_skipped(skipped)}" if skipped else ""
