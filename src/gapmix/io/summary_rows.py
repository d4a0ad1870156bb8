"""Detect the rows of a sheet that hold totals, summary statistics or a footnote."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from gapmix.data.parsing.number_grammar import NUMBER_LIKE
from gapmix.io.raw_sheet import RawSheet, is_number
from gapmix.io.table_file import ReadWarning
from gapmix.utils.errors import InputError

type _Aggregation = Callable[[pl.Series], Any]

_TOTAL_LABEL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt|somme|suma)\b.{0,20}", re.IGNORECASE)
_MEAN_LABEL = re.compile(r"(mean|average|avg|all)\W*", re.IGNORECASE)
_EXACT_TOTAL_LABEL = r"(?i)^\s*(grand |sub-?)?totals?\W*$"
_GROUP_TOTAL_LABEL = r"(?i)^\s*(.+?) (?:total|ergebnis)$"
_FOOTNOTE = re.compile(r"(sources?|notes?|quelle)\s*:.*|[*†‡]+(\s*\S+ .+| [^\W\d]{3,}\.?)", re.IGNORECASE)
_AGGREGATIONS_BY_LABEL: dict[str, _Aggregation] = {
    r"mean|average|avg|mittelwert": pl.Series.mean,
    r"median": pl.Series.median,
    r"sd|(std?|standard)\W*(dev(iation)?)?": pl.Series.std,
    r"se|sem|(std|standard)\W*err(or)?": lambda numbers: numbers.std() / numbers.count() ** 0.5,
    r"var(iance)?": pl.Series.var,
    r"min(imum)?": pl.Series.min,
    r"max(imum)?": pl.Series.max,
    r"n|count": pl.Series.count,
    r"sum|total": pl.Series.sum,
}
# Relative tolerances. A displayed mean is usually rounded more coarsely than a sum.
_MEAN_TOLERANCE = 0.01
_SUM_TOLERANCE = 1e-4
# A value equals the sum of fewer rows than this too often by coincidence.
_MIN_UNLABELED_SUM_ROWS = 6
_PROBE_ROWS = 100


def drop_summary_rows(sheet: RawSheet, warnings: list[ReadWarning]) -> RawSheet:
    """Drop the trailing rows of statistics, totals and footnotes."""
    while True:
        shortened = _drop_total_row(_drop_statistic_rows(sheet, warnings), warnings)
        if shortened is sheet:
            return sheet
        sheet = shortened


def check_no_subtotals(sheet: RawSheet) -> None:
    """Raise `InputError` if a row inside the table is labeled as a total or subtotal."""
    labels = sheet.text[:, 0]
    rows = labels.str.contains_any(["total", "ergebnis"], ascii_case_insensitive=True).fill_null(False).arg_true()
    candidates = labels.gather(rows)
    total_rows = rows.filter(candidates.str.contains(_EXACT_TOTAL_LABEL))
    # A recurring "Total" is a level, as in a table of Male, Female and Total.
    if len(total_rows) > 1 and "sub" not in labels[total_rows[0]].lower():
        total_rows = total_rows.clear()
    if len(rows) and not len(total_rows):  # Excel's subtotals: East, East, East Total
        follows_group = candidates.str.extract(_GROUP_TOTAL_LABEL).eq(labels.shift().gather(rows)).fill_null(False)
        total_rows = rows.filter(follows_group & candidates.is_unique())
    if len(total_rows):
        row = total_rows[0]
        raise InputError(f"Line {sheet.lines[row]} looks like a row of totals ({labels[row]!r}). Remove it.")


def _find_aggregation(row: Sequence[str | None]) -> _Aggregation | None:
    """Return the aggregation that the first non-blank cell of `row` names, or None."""
    label = next((cell.strip(" .:") for cell in row if cell and cell.strip()), "")
    for pattern, aggregation in _AGGREGATIONS_BY_LABEL.items():
        if re.fullmatch(pattern, label, re.IGNORECASE):
            return aggregation
    return None


def _drop_statistic_rows(sheet: RawSheet, warnings: list[ReadWarning]) -> RawSheet:
    """Drop trailing rows such as Mean and SD, if one of them matches the statistic of the rows above."""
    text = sheet.text
    aggregations: list[_Aggregation] = []
    while text.height - len(aggregations) > 3:
        aggregation = _find_aggregation(text.row(-1 - len(aggregations)))
        if aggregation is None or aggregation in aggregations:
            break
        aggregations.append(aggregation)
    # "Max" may be a person's name, and `_drop_total_row` handles sums.
    if set(aggregations) <= {pl.Series.max, pl.Series.sum}:
        return sheet
    body = sheet.take_head(text.height - len(aggregations))
    for aggregation, row in zip(aggregations, text.tail(len(aggregations)).reverse().rows(), strict=True):
        pairs = list(zip(body.text, row, strict=True))
        numeric_pairs = [(column, cell) for column, cell in pairs if is_number(cell or "")]
        is_label_in_body = any(cell in column for column, cell in pairs if (cell or "").isalpha())
        if not numeric_pairs or is_label_in_body:
            continue
        if all(_is_rounded_aggregate(cell, aggregation, column) for column, cell in numeric_pairs):
            line = int(sheet.lines[-len(aggregations)])
            warnings.append(ReadWarning(f"The statistics below the table, from line {line}, were skipped.", line))
            return body
    return sheet


def _is_rounded_aggregate(cell: str, aggregation: _Aggregation, column: pl.Series) -> bool:
    """Return True if `cell` equals `aggregation` of `column`, to the number of decimals that `cell` shows."""
    numbers = column.str.strip_chars().str.replace(",", ".").cast(pl.Float64, strict=False).fill_nan(None)
    cell = cell.strip().replace(",", ".")
    tolerance = 0.51 * 0.1 ** min(len(cell.partition(".")[2]), 6)
    return numbers.count() > 1 and bool(abs(aggregation(numbers) - float(cell)) < tolerance)


def _drop_total_row(sheet: RawSheet, warnings: list[ReadWarning]) -> RawSheet:
    """Drop the last row if it is a footnote, or the sum or mean of the other rows."""
    n_rows = sheet.text.height
    if n_rows < 3:
        return sheet
    last_row = [(cell or "").strip() for cell in sheet.text.row(-1)]
    label_index = next((index for index, cell in enumerate(last_row) if cell), 0)
    line = int(sheet.lines[-1])
    if _FOOTNOTE.fullmatch(last_row[label_index]) and not any(last_row[label_index + 1 :]):
        warnings.append(ReadWarning(f"Line {line} is a footnote, and was skipped.", line))
    elif _is_total_row(sheet.text, last_row, label_index):
        warnings.append(ReadWarning(f"Line {line} holds totals, and was skipped.", line))
    else:
        return sheet
    return sheet.take_head(n_rows - 1)


def _is_total_row(text: pl.DataFrame, last_row: list[str], label_index: int) -> bool:
    """Return True if `last_row`, whose first non-blank cell is at `label_index`, aggregates the rows above it."""
    label = last_row[label_index]
    has_label = bool(label) and not NUMBER_LIKE.fullmatch(label)
    has_total_label = bool(_TOTAL_LABEL.fullmatch(label) or _MEAN_LABEL.fullmatch(label))
    numeric_indices = [index for index, cell in enumerate(last_row) if NUMBER_LIKE.fullmatch(cell)]
    n_text_cells = sum(1 for cell in last_row if cell) - len(numeric_indices)
    if (n_text_cells > 1 or (n_text_cells and not has_label)) and not has_total_label:
        return False
    if has_label and label in text[:-1, label_index]:
        return False
    n_body_rows = text.height - 1
    if has_total_label and _TOTAL_LABEL.fullmatch((text[-2, label_index] or "").strip()):
        n_body_rows -= 1
    summand_counts = []
    for index in numeric_indices:
        summand_counts.append(_count_summands(text[:n_body_rows, index], last_row[index], allow_mean=has_total_label))
        if not has_total_label and not summand_counts[-1]:
            return False
    if has_total_label or not summand_counts:
        return any(summand_counts)
    # Without a label such as "Total", a coincidence is excluded by requiring many summands or several columns.
    differs_from_data = has_label or not last_row[0]
    is_significant = len(summand_counts) > 2 or (
        differs_from_data and (len(summand_counts) > 1 or max(summand_counts) >= _MIN_UNLABELED_SUM_ROWS)
    )
    return text.height >= _MIN_UNLABELED_SUM_ROWS and is_significant


def _count_summands(column: pl.Series, cell: str, allow_mean: bool) -> int:
    """Return the number of non-zero values in `column` if `cell` is their sum under either decimal mark, or else 0."""
    cells = pl.concat([column, pl.Series([cell])])
    candidates = [cells.cast(pl.Float64, strict=False)]
    if candidates[0][-1] is None or candidates[0].head(_PROBE_ROWS).null_count() > cells.head(_PROBE_ROWS).null_count():
        candidates = [
            cells.str.replace_all(f"[^0-9eE{mark}-]", "").str.replace(",", ".").cast(pl.Float64, strict=False)
            for mark in ".,"
        ]
    for numbers in candidates:
        summands = numbers[:-1].fill_nan(None)
        value = numbers[-1] or 0.0
        total = float(summands.sum())
        n_summands = int((summands != 0).sum())
        is_mean = allow_mean and abs(total / max(summands.count(), 1) - value) < _MEAN_TOLERANCE * abs(value)
        if is_mean or (n_summands > 1 and abs(total - value) < _SUM_TOLERANCE * abs(value)):
            return n_summands
    return 0
