"""CSV and TSV: a record a row."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO

from clanker.console.log import counted
from clanker.data.messages import Conversation
from clanker.prep.file_scan import MAX_RECORD_CHARS, FileScan, Records
from clanker.prep.formats.csv_header import (
    HEAD_LINES,
    NO_DELIMITER,
    Header,
    find_header,
    find_legacy_header,
)
from clanker.prep.formats.text import bounded_lines
from clanker.prep.records import legacy
from clanker.prep.records.field_choice import read_records

_LINES_TO_JUDGE_QUOTES = 1000
_WELL_QUOTED = re.compile(r'[^"]*|"[^"]*(""[^"]*)*"')

Rows = Iterator[tuple[list[str], str]]  # each with its place in the file


def read_csv(file: IO[str], suffix: str, scan: FileScan) -> Iterator[str | Conversation]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = bounded_lines(file, scan)
    head = list(itertools.islice(lines, HEAD_LINES))
    if not any(line.strip(' \t\n,;|"') for line in head):
        scan.skipped["empty records"] += 1
        return
    is_legacy = scan.options.uses_legacy_rules
    header = find_legacy_header(head, scan) if is_legacy else find_header(head, scan)
    lines = itertools.chain(head[header.lines :], lines)
    one_column_tsv = header.delimiter == NO_DELIMITER and suffix == ".tsv"
    if not is_legacy and (header.delimiter == "\t" or one_column_tsv):
        rows = _tsv_rows(lines, header, scan)
    else:
        rows = _rows(lines, header, header.lines, scan)
    if is_legacy:
        layout = legacy.choose_field(header.cells, [], scan)
        names = [""] * header.cells.index(layout.fields[0]) + [layout.fields[0]]
        for record, place in _records(rows, header, names, scan):
            yield from layout.documents(record, place, scan)
    else:
        scan.remarks += [] if header.is_written else ["no header"]
        names = _column_names(header)
        yield from read_records(_records(rows, header, names, scan), scan, names)


def _column_names(header: Header) -> list[str]:
    """A column whose name is blank or taken goes by its number."""
    return [
        cell if cell.strip() and cell not in header.cells[:index] else str(index + 1)
        for index, cell in enumerate(header.cells)
    ]


def _rows(
    lines: Iterator[str], header: Header, lines_before: int, scan: FileScan, bare: bool = False
) -> Rows:
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        first = lines_before + reader.line_num + 1
        try:
            yield next(reader), f"line {first}"
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise scan.too_large(f"line {first}") from None
            scan.bad(f"line {first}", f"its quotes do not match ({error})")
            swallowed = lines_before + reader.line_num - first
            scan.skipped["lines within malformed records"] += swallowed


def _tsv_rows(lines: Iterator[str], header: Header, scan: FileScan) -> Rows:
    """Some programs quote a TSV's cells, and in others a quote is text. The first quotes tell."""
    done = header.lines
    for line in lines:
        if '"' in line:
            ahead = [line, *itertools.islice(lines, _LINES_TO_JUDGE_QUOTES)]
            bare = _has_bare_quotes(ahead, header)
            scan.remarks += ["quotes are text"] if bare else []
            yield from _rows(itertools.chain(ahead, lines), header, done, scan, bare)
            return
        done += 1
        cells = line.removesuffix("\n").split(header.delimiter)
        yield [cell.lstrip(" ") for cell in cells] if header.spaced else cells, f"line {done}"


def _has_bare_quotes(lines: list[str], header: Header) -> bool:
    width = len(header.cells)
    rows = [line.rstrip("\n").split(header.delimiter) for line in lines if line.strip()]
    if all(_WELL_QUOTED.fullmatch(cell.lstrip(" ")) for row in rows for cell in row):
        return False
    if width > 1 and all(len(row) == width for row in rows):
        return True
    try:
        list(csv.reader(lines, delimiter=header.delimiter, strict=True))
    except csv.Error as error:
        # A quoted cell may be open where these lines end. A file of quoted cells has others closed.
        may_go_on = "end of data" in str(error) and len(lines) > _LINES_TO_JUDGE_QUOTES
        return not may_go_on and all(len(row) >= width for row in rows)
    return False


def _records(rows: Rows, header: Header, names: list[str], scan: FileScan) -> Records:
    """`names` are those of the first columns, and the others are dropped."""
    width = len(header.cells)
    for row, place in rows:
        if not "".join(row).strip(" \t\n\x1a"):
            scan.skipped["empty records"] += 1
        elif (
            width > 1
            and row[0].endswith(header.cells[0])
            and [cell.lstrip(" \ufeff") for cell in row] == header.cells
        ):
            scan.skipped["repeated headers"] += 1
        elif len(row) > width and "".join(row[width:]).strip():
            scan.bad(place, f"it has {counted(len(row), 'cell')}, and the first row has {width}")
        else:
            yield dict(zip(names, row, strict=False)), place
