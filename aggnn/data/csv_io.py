"""Reading of UTF-8 CSV files in the dialects of spreadsheets, with errors that name the file and the line.

The delimiter may be a comma, a semicolon, a tab or `|`. A file may have decimal commas, title rows, empty rows, and
extra or reordered columns.
"""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from aggnn.errors import InputError
from aggnn.runtime.files import create_read_error

DELIMITERS = "\t;|,"  # the comma is last, because it also occurs inside names and numbers
_SAMPLE_LINE_COUNT = 100


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`. A comment (`# ...`) or Excel's `sep=` line is yielded as an empty line."""
    try:
        with path.open(encoding="utf-8") as file:
            for line in file:
                line = line.removeprefix("\ufeff")  # concatenated files have a byte-order mark for each part
                yield "\n" if line.startswith(("# ", "sep=")) else line
    except OSError as error:
        raise create_read_error(path, error) from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the text is not UTF-8; save it as CSV or plain text in that encoding") from None


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each non-empty row. The delimiter is the one that most lines contain."""
    lines = read_lines(path)
    sample = list(islice(lines, _SAMPLE_LINE_COUNT))
    delimiter = max(DELIMITERS, key=lambda candidate: sum(candidate in line for line in sample))
    reader = csv.reader(chain(sample, lines), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: invalid CSV ({error}); check its quotes") from None


def read_columns(path: Path, column_names: Sequence[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each data row's line number and its cells in the order of `column_names`, which has two or more names.

    The header is the first row with one of `column_names`, in any case and order. Title rows above it, repeated headers
    and other columns are skipped.
    """
    rows = read_rows(path)
    expected = [name.casefold() for name in column_names]
    for line_number, header in islice(rows, _SAMPLE_LINE_COUNT):  # noqa: B007
        if set(names := [cell.strip().casefold() for cell in header]).intersection(expected):
            break
    else:
        raise InputError(f"{path}: no header row; expected the columns {','.join(column_names)}")
    for name in column_names:
        if (count := names.count(name.casefold())) != 1:
            raise InputError(f"{path}, line {line_number}: expected one column named {name}, got {count}")
    indices = [names.index(name) for name in expected]
    select_cells, min_cell_count = itemgetter(*indices), max(indices) + 1
    for line_number, cells in rows:
        if len(cells) < min_cell_count or any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{path}, line {line_number}: expected {len(header)} cells as in the header, got {len(cells)}; "
                "correct or remove the row"
            )
        if cells != header:
            yield line_number, select_cells(cells)
