"""Parquet and Arrow. Only the chosen columns are read, a few rows at a time."""

import itertools
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from clanker.data.messages import Conversation
from clanker.errors import UsageError
from clanker.prep.file_scan import MAX_RECORD_CHARS, FileScan
from clanker.prep.records import legacy
from clanker.prep.records.field_choice import SAMPLE_RECORDS, choose_layout
from clanker.prep.records.layout import Layout, reader_for

_BATCH_BYTES = 8_000_000
_MAX_BYTES_PER_CHAR = 4

_Batches = Iterator[tuple[int, Any]]  # each after the number of rows before it


def read_columnar(
    file: IO[bytes], scan: FileScan, *, shuffle: bool
) -> Iterator[str | Conversation]:
    """`shuffle` mixes a Parquet file's row groups, always in the same way."""
    with ExitStack() as stack:
        if not hasattr(file, "raw") or not file.seekable():  # compressed as a whole
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        file.seek(0)
        magic = file.read(6)
        try:
            is_parquet = magic.startswith(b"PAR1")
            table = _Parquet(file, scan, shuffle) if is_parquet else _Arrow(file, magic)
            schema = _flat(table.schema.empty_table()).schema
            layout = _layout(table, schema, scan)
            columns = _columns(table.schema.names, schema.names, layout, scan)
            is_nested = any(pa.types.is_nested(kind) for kind in table.schema.types)
            for first_row, batch in table.batches(columns):
                for row, record in enumerate(_records(batch, columns), start=first_row + 1):
                    if is_nested and scan.options.reads_every_field:
                        record = {name: _without_nulls(value) for name, value in record.items()}
                    yield from layout.documents(record, f"row {row}", scan)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise UsageError(f"{scan.name} is not valid Parquet or Arrow: {error}") from None


class _Parquet:
    def __init__(self, file: IO[bytes], scan: FileScan, shuffle: bool) -> None:
        self._file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        self._scan, self._shuffle = scan, shuffle
        self.schema = self._file.schema_arrow

    def batches(self, columns: Sequence[str]) -> _Batches:
        groups = list(map(self._file.metadata.row_group, range(self._file.num_row_groups)))
        first_rows = [0, *itertools.accumulate(group.num_rows for group in groups)]
        order = list(range(len(groups)))
        if self._shuffle:
            random.Random(0).shuffle(order)
        done, prefixes = 0, tuple(f"{name}." for name in columns)
        self._scan.share_read = lambda: done / max(first_rows[-1], 1)
        for index in order:
            row, group = first_rows[index], groups[index]
            chunks = map(group.column, range(group.num_columns))
            chosen = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
            size_bytes = sum(chunk.total_uncompressed_size for chunk in chosen)
            row_bytes = size_bytes // max(group.num_rows, 1) + 1
            if row_bytes > MAX_RECORD_CHARS * _MAX_BYTES_PER_CHAR:
                raise self._scan.too_large(f"row {row + 1}")
            rows = min(max(_BATCH_BYTES // row_bytes, 1), 256)
            for batch in self._file.iter_batches(rows, [index], list(columns), use_threads=False):
                yield row, batch
                row, done = row + len(batch), done + len(batch)


class _Arrow:
    def __init__(self, file: IO[bytes], magic: bytes) -> None:
        self._file, self._is_stream = file, magic != b"ARROW1"
        self.schema = self._open().schema

    def batches(self, columns: Sequence[str]) -> _Batches:
        """A batch always comes with all its columns."""
        reader, row = self._open(), 0
        count = 0 if self._is_stream else reader.num_record_batches
        for batch in reader if self._is_stream else map(reader.get_batch, range(count)):
            yield row, batch
            row += len(batch)

    def _open(self) -> Any:
        self._file.seek(0)
        return pa.ipc.open_stream(self._file) if self._is_stream else pa.ipc.open_file(self._file)


def _flat(batch: Any) -> Any:
    """A table whose nested fields go by dotted names."""
    table = pa.table(batch)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _columns(
    outer: list[str], flat: list[str], layout: Layout | legacy.OneField, scan: FileScan
) -> list[str]:
    """Those that are read. The others are named as left out."""
    names = dict.fromkeys([*outer, *flat]) if scan.options.reads_every_field else flat
    columns = [name for name in names if layout.reads(name)]
    scan.leave_out_fields(dict.fromkeys(outer, True), columns)
    return columns


def _without_nulls(value: Any) -> Any:
    """A column gives each of its objects the keys of all, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _records(batch: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    flat = batch if set(columns) <= set(batch.schema.names) else _flat(batch)
    held = [(batch if name in batch.schema.names else flat)[name] for name in columns]
    for offset in range(0, len(batch), 1024):
        values = [column.slice(offset, 1024).to_pylist() for column in held]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))


def _layout(table: _Parquet | _Arrow, schema: Any, scan: FileScan) -> Layout | legacy.OneField:
    with_strings = [field for field in schema if "string" in str(field.type)]
    if scan.options.uses_legacy_rules:
        names = [field.name for field in with_strings if not pa.types.is_nested(field.type)]
        return legacy.choose_field(schema.names, names, scan)
    names = [field.name for field in with_strings if "binary" not in str(field.type)]
    if names and scan.options.reads_every_field:  # an answer may be a number, or an object
        names = list(dict.fromkeys([*names, *filter(reader_for(scan).reads, table.schema.names)]))
    sample: list[dict[str, Any]] = []
    for _, batch in table.batches(names):
        sample += _records(batch.slice(0, SAMPLE_RECORDS), names)
        if len(sample) >= SAMPLE_RECORDS or batch.nbytes > _BATCH_BYTES / 2:
            break
    if not names:
        raise UsageError(f"{scan.name} has no column of text, only {', '.join(schema.names)}.")
    return choose_layout(sample, scan, schema.names)
