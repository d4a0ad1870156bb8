"""Locate the header and the body of a table among rows that may include titles and footnotes."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import polars as pl

from gapmix.io.limits import check_column_count
from gapmix.io.raw_sheet import DETECTION_ROWS, RawRow, RawSheet, is_number
from gapmix.io.row_filtering import build_sheet
from gapmix.io.table_file import ReadWarning
from gapmix.utils.errors import InputError
from gapmix.utils.text import format_count

# The first line of a footer: a horizontal line, a comment, "Dataset: ...", or a database's row count.
_FOOTER = re.compile(
    r"[-=_*`]{3,}.*|#(?![\d#]|[A-Z/0]+[!?]?$).*|[^\W\d][\w ]{2,30}:( .*)?|\(?\d+ (rows?|records)\b.*", re.DOTALL
)


def _count_nonblank_cells(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header_index(rows: Sequence[RawRow], warnings: list[ReadWarning]) -> int:
    """Return the index of the header in `rows`, skipping titles and comments above it."""
    nonblank_rows = [row for row in rows[:DETECTION_ROWS] if _count_nonblank_cells(row.cells)]
    if not nonblank_rows:
        raise InputError("The file is empty.")
    check_column_count(max(len(row.cells) for row in nonblank_rows))
    width = Counter(len(row.cells) for row in reversed(nonblank_rows)).most_common(1)[0][0]
    max_nonblank = max(_count_nonblank_cells(row.cells) for row in nonblank_rows if len(row.cells) == width)

    def is_header(row: RawRow, next_row: RawRow | None) -> bool:
        has_table_width = len(row.cells) == width
        if row.cells[0].startswith("#") and not has_table_width:
            return False
        if max_nonblank == 1:  # In a single column, only a blank line distinguishes a title from the header.
            precedes_blank_line = next_row is not None and next_row.line > row.line + 1
            return not precedes_blank_line or len(row.cells[0].split()) < 3
        n_nonblank = _count_nonblank_cells(row.cells)
        has_unnamed_index = (
            has_table_width
            and not row.cells[0].strip()
            and all(map(str.strip, row.cells[max_nonblank - n_nonblank : max_nonblank]))
        )
        is_mostly_named = 2 * n_nonblank > max_nonblank and (n_nonblank >= max_nonblank - 1 or has_table_width)
        return has_unnamed_index or is_mostly_named

    candidates = (row for row, next_row in zip_longest(nonblank_rows, nonblank_rows[1:]) if is_header(row, next_row))
    header = next(candidates, nonblank_rows[0])
    if _count_nonblank_cells(header.cells) < max_nonblank:
        next_rows = [row for row in nonblank_rows if row.line > header.line]
        has_numbers = [any(map(is_number, row.cells)) for row in next_rows[:2]]
        if (
            header.cells[0].strip()
            and has_numbers == [False, True]
            and _count_nonblank_cells(next_rows[0].cells) == max_nonblank
        ):
            header = next_rows[0]  # The shorter row above it is a comment, such as "Exported by,Ann".
        else:
            header = _find_header_after_preamble([header, *next_rows], max_nonblank) or header
    if header is not nonblank_rows[0]:
        warnings.append(ReadWarning(f"Line {header.line} is the header; the text above it was skipped.", header.line))
    return next(index for index, row in enumerate(rows) if row is header)


def _find_header_after_preamble(rows: Sequence[RawRow], width: int) -> RawRow | None:
    """Return the first complete row, if it is above numbers and a blank line separates it from key-value rows."""
    for previous_row, row, next_row in zip(rows, rows[1:], rows[2:], strict=False):
        if _count_nonblank_cells(row.cells) >= width:
            is_above_numbers = not any(map(is_number, row.cells)) and any(map(is_number, next_row.cells))
            return row if row.line > previous_row.line + 1 and is_above_numbers else None
    return None


def extract_sheet(rows: Sequence[RawRow], warnings: list[ReadWarning]) -> RawSheet:
    """Return the table in `rows`. Raise `InputError` if a row's length differs from the header's."""
    header_index = find_header_index(rows, warnings)
    header = rows[header_index]
    width = max(index for index, cell in enumerate(header.cells) if cell.strip()) + 1
    body = [
        row
        for row in _drop_footer(list(rows[header_index + 1 :]), width, warnings)
        if len(row.cells) >= max(width, 2) or _count_nonblank_cells(row.cells) or row.cells == [""]
    ]
    n_header_cells = len(header.cells)
    for row in body:
        n_cells = len(row.cells)
        if n_cells < width or (n_cells > n_header_cells and any(map(str.strip, row.cells[n_header_cells:]))):
            raise InputError(
                f"Line {row.line} has {format_count(n_cells, 'cell')}, "
                f"but the header on line {header.line} has {width}."
            )
    cells_by_column = list(zip_longest(*(row.cells for row in body), fillvalue=""))
    columns = [pl.Series(cells, dtype=pl.String) for cells in cells_by_column[:n_header_cells]]
    return build_sheet(header, columns, np.array([row.line for row in body], dtype=np.int64), warnings)


def is_possible_footnote(cells: Sequence[str | None]) -> bool:
    """Return True if the last row of a file, given as `cells`, could be text below the table."""
    first_cell = cells[0] or ""
    return not any(cells[1:]) or first_cell.startswith("#") or first_cell.endswith(":")


def _drop_footer(body: list[RawRow], width: int, warnings: list[ReadWarning]) -> list[RawRow]:
    """Return `body` without its footer: the trailing single-cell rows from the first footnote, and blank rows."""
    has_colon_labels = bool(body) and "".join(body[0].cells[:1]).endswith(":")

    def is_footer_candidate(row: RawRow) -> bool:
        if not row.cells:
            return True
        # A key and a value, such as "Source:,WHO"
        is_key_value = (
            row.cells[0].endswith(":") and _count_nonblank_cells(row.cells) <= 2 < width and not has_colon_labels
        )
        if (is_key_value or len(row.cells) != width) and _FOOTER.fullmatch(row.cells[0]):
            return True
        return not _count_nonblank_cells(row.cells[1:] if width > 1 else row.cells)

    first_candidate = len(body)
    while first_candidate > 1 and is_footer_candidate(body[first_candidate - 1]):
        first_candidate -= 1
    data_rows = body[:first_candidate][-DETECTION_ROWS:]
    data_labels = [row.cells[0].strip() for row in data_rows if row.cells]
    has_footer_like_data = sum(1 for label in data_labels if _FOOTER.fullmatch(label)) > 1
    is_dense = all(_count_nonblank_cells(row.cells) > 1 for row in data_rows)
    max_words = max((len(label.split()) for label in data_labels), default=0)
    end = len(body)
    for index, row in enumerate(body[first_candidate:], first_candidate):
        if not _count_nonblank_cells(row.cells) or (label := row.cells[0].strip()) in data_labels:
            continue
        n_words = len(label.split())
        follows_blank_row = not _count_nonblank_cells(body[index - 1].cells)
        is_separated = follows_blank_row and width > 2 and (n_words > 1 or (is_dense and label.isalpha()))
        if is_separated or n_words > max(2 * max_words, 2) or (_FOOTER.fullmatch(label) and not has_footer_like_data):
            warnings.append(ReadWarning(f"The text below the table, from line {row.line}, was skipped.", row.line))
            end = index
            break
    while end and not _count_nonblank_cells(body[end - 1].cells) and (width > 2 or not body[end - 1].cells):
        end -= 1
    return body[:end]
