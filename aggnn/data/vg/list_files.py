"""Reading of the alias lists and name lists of `prepare --vocabulary`, in any text or spreadsheet dialect."""

import csv
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from aggnn.data.csv_io import DELIMITERS, read_lines
from aggnn.data.json_io import quote_text
from aggnn.errors import InputError

logger = logging.getLogger("aggnn")

# Workbooks are matched so that they are rejected by name instead of being ignored.
_SUFFIXES = (".txt", ".csv", ".tsv", ".txt.txt", ".txt.csv", ".xlsx", ".xls", ".ods")
_TO_COMMAS = str.maketrans(dict.fromkeys(DELIMITERS, ","))


def find_list_file(directory: Path, stems: tuple[str, ...]) -> Path | None:
    """Find the file in `directory` that has one of `stems`, in any case, and one of `_SUFFIXES`."""
    patterns = [stem + suffix for suffix in _SUFFIXES for stem in stems]
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern, case_sensitive=False))]
    for path in paths[1:]:
        logger.warning("%s is ignored, because %s is read instead", path, paths[0].name)
    return paths[0] if paths else None


def _read_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty line's number and its non-empty cells. All of `DELIMITERS` separate cells, in any mix."""
    for line_number, line in enumerate(read_lines(path), 1):
        text = line.translate(_TO_COMMAS)
        if text.count('"') % 2:  # an inch mark, which must not open a quoted cell
            text = text.replace('"', "")
        try:
            cells = [cell for cell in map(str.strip, next(csv.reader([text], skipinitialspace=True))) if cell]
        except csv.Error as error:
            raise InputError(f"{path}, line {line_number}: invalid CSV ({error}); check its quotes") from None
        if cells:
            yield line_number, cells


def read_alias_groups(path: Path) -> list[list[str]]:
    """Read the names on each line of the alias list `path`."""
    # A spreadsheet that expects another delimiter saves the whole line as one quoted cell.
    groups = [cells if len(cells) > 1 else cells[0].split(",") for _, cells in _read_cells(path)]
    if max(map(len, groups), default=0) == 1:
        raise InputError(f"{path}: no line has two names, so nothing would be merged; separate the names with commas")
    return groups


def read_names(path: Path) -> list[str]:
    """Read one name per line of `path`, or all names from its only line. Numeric cells next to a name are ignored."""
    if not (rows := list(_read_cells(path))):
        raise InputError(f"{path}: the list is empty; write one name on each line, or remove the file")
    names = []
    for line_number, cells in rows:
        if len(cells) > 1:
            cells = [cell for cell in cells if not re.fullmatch(r"[\d.]+", cell)] or cells
        if len(cells) > 1 and len(rows) > 1:
            raise InputError(
                f"{path}, line {line_number}: expected one name, got {' and '.join(map(quote_text, cells[:2]))}; "
                "write one name on each line, in double quotes if it contains a comma"
            )
        names += cells
    return names
