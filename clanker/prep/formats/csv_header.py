"""Finding a CSV file's delimiter and its header, which it may lack, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from clanker.prep.file_scan import FileScan
from clanker.prep.records import legacy
from clanker.prep.records.field_choice import names_the_text, refuse_fields

HEAD_LINES = 30
NO_DELIMITER = "\x1f"  # for a file of one column, whose commas are text
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 4
_NAME_CHARS, _NAME_WORDS = 64, 4
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")


@dataclass(frozen=True)
class Header:
    delimiter: str
    cells: list[str]  # as they are written. For a file without a header, the columns' numbers
    lines: int  # before the first row of data
    spaced: bool = False  # a space follows each delimiter, and is no part of the text
    is_written: bool = True


def find_legacy_header(head: Sequence[str], scan: FileScan) -> Header:
    """Version 0.1 took the first line with a cell of the right name, even a row of data."""
    for number, line in enumerate(head, start=1):
        delimiter, cells = _widest_split(line)
        if legacy.named_field(cells, scan) is not None:
            return Header(delimiter, cells, number, _is_spaced(line, delimiter, cells))
    raise legacy.no_field(scan)


def find_header(head: Sequence[str], scan: FileScan) -> Header:
    """The line that names the text, below a title at most. Else the table's first line, or none."""
    asked = scan.options.text_fields
    by_number = bool(asked) and all(field.isdecimal() for field in asked)
    for index, line in enumerate([] if by_number else head):
        delimiter, cells = _widest_split(line)
        is_named = names_the_text(cells, scan) and (asked or all(map(_could_be_name, cells)))
        if is_named and _is_title(head[:index], delimiter, cells):
            return Header(delimiter, cells, index + 1, _is_spaced(line, delimiter, cells))
    delimiter, rows = _table(head)
    (index, first), below = rows[0], [cells for _, cells in rows[1:]]
    spaced = _is_spaced(head[index], delimiter, first)
    if _is_header(first, below):
        return Header(delimiter, first, index + 1, spaced)
    numbers = [str(number) for number in range(1, len(first) + 1)]
    if not by_number:
        problem = f"has no column {asked[0]!r}, and " if asked else "has "
        problem += "a first row that looks like data, not a header. Name a column by its number"
        records = [dict(zip(numbers, cells, strict=True)) for _, cells in rows]
        raise refuse_fields(problem, records, scan)
    is_pandas = [cell for cell in first if cell] == [str(n) for n in range(sum(map(bool, first)))]
    return Header(delimiter, numbers, index + is_pandas, spaced, is_written=False)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _widest_split(line: str) -> tuple[str, list[str]]:
    splits = [(delimiter, _split(line, delimiter)) for delimiter in NO_DELIMITER + _DELIMITERS]
    return max(splits, key=lambda split: len(split[1]))


def _is_spaced(line: str, delimiter: str, cells: list[str]) -> bool:
    return len(cells) > 1 and line.rstrip("\n") == f"{delimiter} ".join(map(str.strip, cells))


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _could_be_name(cell: str) -> bool:
    cell = cell.strip()
    is_sentence = len(cell.split()) > _NAME_WORDS or cell.endswith((".", "!", "。"))
    return len(cell) <= _NAME_CHARS and not is_sentence and not _NUMBER.fullmatch(cell)


def _is_title(above: Sequence[str], delimiter: str, header: Sequence[str]) -> bool:
    """Whether the lines above a would-be header are a title, and not the table's own rows."""
    filled = [_filled(_split(line, delimiter)) for line in above]
    like_rows = sum(count >= _filled(header) for count in filled)
    return like_rows <= 1 or (like_rows <= _MAX_TITLE_LINES and filled[-1] == 0)


def _is_header(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Names are short words that differ from each other, and from the values under them."""
    names = [cell for cell in first if cell.strip()]
    recurs = any(cell and cell == row[i] for i, cell in enumerate(first) for row in below)
    is_distinct = len(set(names)) == len(names) and (not recurs or first in below)
    return is_distinct and all(map(_could_be_name, names))


def _table(head: Sequence[str]) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter that gives most rows one width, and those rows with their line indexes."""
    tables = {delimiter: _rows_of_one_width(head, delimiter) for delimiter in "\t,;|"}
    delimiter = max(tables, key=lambda each: tables[each][0])
    if tables[delimiter][0] <= 0.5:
        delimiter = NO_DELIMITER
    rows = _rows_of_one_width(head, delimiter)[1]
    # A spreadsheet pads a title with empty cells to the table's width.
    while len(rows) > 1 and _filled(rows[0][1]) == 1 < _filled(rows[-1][1]) and rows[0][1][0]:
        del rows[0]
    return delimiter, rows


def _rows_of_one_width(
    head: Sequence[str], delimiter: str
) -> tuple[float, list[tuple[int, list[str]]]]:
    """The rows of the commonest width, after their share of all rows: 0 for a single column."""
    tabs = [line.count("\t") for line in head if line.strip()]
    is_bare = delimiter == "\t" and len(set(tabs)) == 1
    reader = csv.reader(
        head,
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
    )
    rows, index = [], 0
    for cells in reader:
        if _filled(cells):
            rows.append((index, cells))
        index = reader.line_num
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    table = [(index, cells) for index, cells in rows if len(cells) == width]
    return (len(table) / len(rows) if width > 1 else 0), table
