"""Detect the dialect of CSV and other delimited text, and split it into cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np
import polars as pl

from gapmix.io.formula_escaping import unescape_formulas
from gapmix.io.limits import MAX_CELL_CHARACTERS, check_column_count
from gapmix.io.options import DEFAULT_NA_VALUES
from gapmix.io.raw_sheet import DETECTION_ROWS, RawRow, RawSheet, is_number
from gapmix.io.row_filtering import build_sheet
from gapmix.io.table_detection import extract_sheet, find_header_index, is_possible_footnote
from gapmix.io.table_file import ReadWarning
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.utils.errors import InputError

_SEPARATORS = "\t;|,"  # The comma loses a tie, because it may be a decimal mark.
_SPACES = " "  # As a separator, this matches any run of spaces.
_HEAD_CHARACTERS = 1 << 20
_MIN_POLARS_CHARACTERS = 1 << 14
_COUNT_BLOCK_BYTES = 1 << 19


def read_delimited(
    text: str, separator: str | None, warnings: list[ReadWarning], utf8_data: bytes = b""
) -> tuple[RawSheet, str]:
    """Return the table in `text` and its separator, which is detected if `separator` is None.

    `utf8_data` is `text` encoded as UTF-8, if the caller has it. It saves encoding a large text again.
    """
    original_text = text
    text = text.removesuffix("\x1a")  # the DOS end-of-file mark
    if "\n" not in text:  # the line endings of old Excel for Mac
        text = text.replace("\r", "\n")
    if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # Excel's separator hint
        text = text[hint.end() :]
        separator = separator or hint.group(1)
    if separator in ("\\t", "tab"):
        separator = "\t"
    if not separator:
        text, separator = _normalize_dialect(_remove_line_quotes(text))
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"The separator must be one character; got {separator!r}.")
    first_line = re.split("[\r\n]", text[:_HEAD_CHARACTERS], maxsplit=1)[0]
    check_column_count(first_line.count(separator) + 1)
    sheet = None
    if len(text) > _MIN_POLARS_CHARACTERS and separator != _SPACES:
        data = utf8_data if utf8_data and text is original_text else text.encode()
        sheet = _read_with_polars(text, data, separator, warnings)
    if sheet is None:
        sheet = extract_sheet(list(_iter_rows(text, separator)), warnings)
    if "'" in text:
        names = unescape_formulas(pl.Series(sheet.text.columns))
        columns = [unescape_formulas(column).alias(name) for column, name in zip(sheet.text, names, strict=True)]
        sheet = RawSheet(pl.DataFrame(columns), sheet.lines)
    return sheet, "\t" if separator == _SPACES else separator


def _iter_rows(text: str, separator: str, strict: bool = True) -> Iterator[RawRow]:
    """Yield the rows of `text`. If `strict`, an unbalanced quotation mark raises `InputError`."""
    has_padded_quotes = separator == _SPACES or f'{separator} "' in text[:_HEAD_CHARACTERS]
    if separator == _SPACES:
        text = re.sub(r"(?m)^ +| +(?=\r?$)", "", text)
    elif has_padded_quotes or f'" {separator}' in text[:_HEAD_CHARACTERS]:
        text = re.sub(f'(?<=[^"]") +(?=[{re.escape(separator)}\r\n]|$)', "", text)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=has_padded_quotes)
    line = 1
    try:
        for cells in reader:
            if strict and reader.line_num > line and _has_merged_rows(cells, separator):
                raise InputError(
                    f"Line {line} has a quotation mark that is closed only on line {reader.line_num}, "
                    "which merges the rows between them into one cell. Remove it, or double it."
                )
            yield RawRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):  # The csv module has one exception class for all failures.
            raise InputError(
                f"Line {line} has a quotation mark that is never closed, "
                f"or a cell over the limit of {MAX_CELL_CHARACTERS:,} characters."
            ) from None
        raise InputError(f"Line {line} has a quotation mark that is not closed at the end of its cell.") from None


def _has_merged_rows(cells: list[str], separator: str) -> bool:
    """Return True if a multiline row would be several rows of the same structure without its quotation marks."""
    rows = [line.split(separator) for line in separator.join(cells).splitlines() if line]
    if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
        return False
    if len(rows) > 2 and len(rows[0]) > 2:
        return True
    numeric_flags = [
        {is_number(cell) for cell in column if cell.strip() not in ("", *DEFAULT_NA_VALUES)}
        for column in zip(*rows, strict=True)
    ]
    return {True} in numeric_flags and all(len(flags) < 2 for flags in numeric_flags)


def _read_head_rows(text: str, separator: str) -> list[RawRow]:
    """Return the first `DETECTION_ROWS` rows, tolerating unbalanced quotation marks."""
    line_end = text.find("\n", _HEAD_CHARACTERS)
    head = text if line_end < 0 else text[: line_end + 1]
    return list(islice(_iter_rows(head, separator, strict=False), DETECTION_ROWS))


def _read_head_cells(text: str, separator: str) -> list[Sequence[str]]:
    """Return the cells of the non-empty rows of `_read_head_rows`."""
    return [row.cells for row in _read_head_rows(text, separator) if row.cells]


def _is_space_delimited(text: str, n_rows_to_exceed: int) -> bool:
    """Return True if spaces split more than `n_rows_to_exceed` lines into a header and rows with numbers."""
    try:
        rows = _read_head_cells(text, _SPACES)
    except InputError:
        return False
    if not rows:
        return False
    width, n_rows = Counter(map(len, rows)).most_common(1)[0]
    header, *body = (cells for cells in rows if len(cells) == width)
    is_numeric = [sum(map(is_number, column)) > len(body) / 2 for column in zip(*body, strict=True)]
    is_table = width > 1 and n_rows > n_rows_to_exceed and 2 * n_rows >= len(rows) and not any(map(is_number, header))
    # The header "body weight" above the cell "12 kg" is a single column.
    return is_table and any(is_numeric) and (width > 2 or all(is_numeric) or "  " in text[:1000])


def _detect_separator(text: str) -> str:
    """Return the separator that splits the most lines into the same number of cells."""
    best_separator = ","
    best_n_rows = best_width = 0
    for separator in _SEPARATORS:
        if separator not in text[:_HEAD_CHARACTERS]:
            continue
        try:
            rows = _read_head_cells(text, separator)
        except InputError:  # A cell over the length limit is a line that another separator splits.
            continue
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if not widths:
            continue
        width, n_rows = widths.most_common(1)[0]
        first_row = next(cells for cells in rows if len(cells) == width)
        # A single column of numbers with decimal commas also splits evenly, but its header does not split.
        lacks_header = first_row is not rows[0] and width == 2 and all(c.strip("+- ").isdigit() for c in first_row)
        if separator == "," and lacks_header and not best_n_rows:
            return ";"
        if 2 * n_rows >= len(rows) and (n_rows, width) > (best_n_rows, best_width):
            best_separator, best_n_rows, best_width = separator, n_rows, width
    return _SPACES if best_n_rows < DETECTION_ROWS and _is_space_delimited(text, best_n_rows) else best_separator


def _convert_fixed_width(text: str) -> str | None:
    """Convert fixed-width text, whose cells may be blank or contain spaces, to TSV. Return None for other text."""
    lines = [line.rstrip() for line in text.splitlines()]
    if len(lines) < 3 or "  " not in text or '"' in text or "\t" in text:
        return None
    is_occupied = np.zeros(max(map(len, lines)), dtype=np.bool_)
    for line in lines:
        is_occupied[: len(line)] |= np.frombuffer(line.encode("utf-32-le", "replace"), np.uint32) != ord(" ")
    header = lines[0]
    starts = [run.start() for run in re.finditer(b"\1+", is_occupied.tobytes()) if header[slice(*run.span())].strip()]
    fields = [slice(*bounds) for bounds in pairwise([0, *starts[1:], None])]
    names = [header[field].strip() for field in fields]
    if len(names) < 2 or names not in (header.split(), re.split("  +", header.strip())):
        return None
    rows = [[line[field].strip() for field in fields] if line else [] for line in lines]
    # A column without a header, such as row names, would be merged into its neighbor.
    has_merged_columns = any(
        "  " in cell or (" " in cell and is_number(cell.split()[0])) for row in rows for cell in row
    )
    # The header "test score" may belong to one narrow column.
    has_empty_column = not all(map(any, zip(*filter(None, rows[1:]), strict=True)))
    return None if has_merged_columns or has_empty_column else "\n".join(map("\t".join, rows))


def _add_row_name_header(text: str) -> tuple[str, str] | None:
    """Add the header cell that R's write.table omits above row names. Return the text and its separator, or None."""
    header = re.match(r'"[^"\n]*"(?:([ \t;])"[^"\n]*")+\r?\n"', text)
    if not header:
        return None
    separator = header[1]
    names, *rows = _read_head_cells(text, separator)
    is_header_short = all(len(row) == len(names) + 1 for row in rows) and any(row[-1] for row in rows)
    if is_header_short and len({row[0] for row in rows}) == len(rows):
        return f'""{separator}{text}', separator
    return None


def _remove_line_quotes(text: str) -> str:
    """Unquote a file in which every line is one quoted cell, as a spreadsheet saves lines that it did not split."""
    if not re.match(r'"([^"\n]|"")*[,;\t]([^"\n]|"")*"\r?\n', text[:MAX_CELL_CHARACTERS]):
        return text
    rows = [row.cells for row in _iter_rows(text, ",", strict=False)]
    if any(len(cells) > 1 for cells in rows):
        return text
    unquoted = "\n".join("".join(cells) for cells in rows)
    head = _read_head_cells(unquoted, _detect_separator(unquoted))
    # "Name, first" may be the header of a single column, but then a space follows its comma.
    is_table = len({len(cells) for cells in head}) == 1 and not any(cell.startswith(" ") for cell in head[0])
    return unquoted if is_table else text


def _normalize_dialect(text: str) -> tuple[str, str]:
    """Return `text` in a form that a single character splits into cells, and that character."""
    if with_row_names := _add_row_name_header(text):
        return with_row_names
    separator = _detect_separator(text)
    if separator != _SPACES:
        if separator in text[:_HEAD_CHARACTERS]:
            return text, separator
        if text.startswith("# ") and _is_space_delimited(text[2:], 0):  # the header of numpy.savetxt
            return text[2:], _SPACES
    elif len({len(cells) for cells in _read_head_cells(text, _SPACES)}) == 1:
        return text, separator
    tab_delimited = _convert_fixed_width(text)
    return (tab_delimited, "\t") if tab_delimited else (text, separator)


def _read_with_polars(text: str, data: bytes, separator: str, warnings: list[ReadWarning]) -> RawSheet | None:
    """Split a large file with Polars. Return None unless every line below the header is exactly one complete row."""
    head = _read_head_rows(text, separator)
    header_warnings: list[ReadWarning] = []
    header = head[find_header_index(head, header_warnings)]
    if not separator.isascii() or f'{separator} "' in text[:_HEAD_CHARACTERS] or len(header.cells) < 2:
        return None
    header_offset = 0
    for _ in range(header.line - 1):
        header_offset = data.find(b"\n", header_offset) + 1
    data = data[header_offset:]
    try:
        schema = {str(index): pl.String for index in range(len(header.cells))}
        cells = pl.read_csv(data, separator=separator, has_header=False, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    if [cell or "" for cell in cells.row(0)] != header.cells or is_possible_footnote(cells.row(-1)):
        return None
    max_cell_bytes = cells.select(pl.max_horizontal(pl.all().str.len_bytes().max())).item()
    n_lines = _count_character(data, "\n")
    if not data.endswith(b"\n"):
        n_lines += 1
    if max_cell_bytes > MAX_CELL_CHARACTERS or cells.height != n_lines:
        return None
    if cells[:, -1].has_nulls():  # Polars silently pads a short row with nulls.
        n_separators = _count_character(data, separator)
        if b'"' in data:
            n_separators -= sum(int(column.str.count_matches(separator, literal=True).sum()) for column in cells)
        if n_separators != cells.height * (cells.width - 1):
            return None
    warnings.extend(header_warnings)
    return build_sheet(header, cells[1:].get_columns(), np.arange(1, cells.height) + header.line, warnings)


def _count_character(data: bytes, character: str) -> int:
    """Count the occurrences of an ASCII character, in parallel."""
    array = np.frombuffer(data, dtype=np.uint8)
    blocks = make_slices(len(array), _COUNT_BLOCK_BYTES)
    return sum(map_in_threads(lambda block: int(np.count_nonzero(array[block] == ord(character))), blocks))
