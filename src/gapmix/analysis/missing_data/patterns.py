"""Describe the patterns of missing values in a table, and test whether they are missing completely at random."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.factory import open_table
from gapmix.data.column_types import LEVELS, NUMBERS
from gapmix.data.detection.inference import ColumnTypes, infer_schema
from gapmix.data.encoding.decoding import build_result_frame
from gapmix.data.encoding.encoded_table import compute_row_keys
from gapmix.data.encoding.encoder import encode_table
from gapmix.data.partitioning.dataset import Dataset
from gapmix.data.schema.schema import Schema
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.model import MixtureModel
from gapmix.mixture.submodel import MixturePrior
from gapmix.parallel.threads import limit_threads
from gapmix.utils.arrays import sum_by_group
from gapmix.utils.errors import suppress_warnings
from gapmix.utils.summary import Summary, SummarySection, TextTable
from gapmix.utils.text import format_p_value
from gapmix.utils.typing import BoolArray, FloatArray, Frame, IntArray, TableLike

_SIGNIFICANCE_LEVEL = 0.05
_MAX_TESTED_COLUMNS = 60
_MAX_TESTED_ROWS = 100_000
_MAX_TESTED_LEVELS = 30
_MAX_PATTERNS = 10_000
_MAX_DISPLAYED_ROWS = 10
_STOPPING = StoppingCriteria(500, 1e-12)


@dataclass(frozen=True, repr=False)
class Missingness(Summary):
    """The printable result of `missingness`.

    Attributes
    ----------
    patterns : frame
        Columns "missing" (the names of the missing columns) and "n_rows", in descending order of frequency.
    statistic, df, p_value : float
        Little's test that values are missing completely at random (MCAR), over the numeric and binary columns.
    predictors : frame
        For each "column" with missing values and each "predictor", the "strength" of the association between the
        predictor and the column's missingness (an absolute correlation, or Cramér's V), and a "p_value" with a
        Bonferroni correction for the number of predictors.
    """

    patterns: Frame
    statistic: float
    df: int
    p_value: float
    predictors: Frame


class _LittleTest(NamedTuple):
    """The result of Little's MCAR test. The defaults mean that the test does not apply."""

    statistic: float = np.nan
    df: int = 0
    p_value: float = np.nan


class _MissingnessAssociation(NamedTuple):
    """The association between one column's missingness and the values of another."""

    column: str
    predictor: str
    strength: float
    p_value: float


def open_parsed_table(table: TableLike | TableAdapter) -> TableAdapter:
    """Open `table` as an estimator reads it: a sentinel value is missing, and an empty checkbox is not."""
    adapter = open_table(table)
    with suppress_warnings():
        return infer_schema(adapter, raw_numeric=True, quiet=True).apply_parsers(adapter)


def build_missing_mask(adapter: TableAdapter) -> BoolArray:
    """Return the mask of missing cells, with shape (n_columns, n_rows)."""
    return np.array([adapter.get_missing_mask(index) for index in range(len(adapter.names))])


def count_missing_patterns(missing_mask: BoolArray) -> tuple[BoolArray, IntArray]:
    """Return the distinct patterns (n_patterns, n_columns) and their row counts, in descending order of count."""
    keys = compute_row_keys(missing_mask.view(np.uint8))
    _, first_rows, counts = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return missing_mask.T[first_rows[order]], counts[order]


def _estimate_normal_moments(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the maximum likelihood mean and covariance of `values` (n_rows, n_columns), which may contain NaN."""
    adapter = open_table(values)
    schema = infer_schema(adapter, "numeric")
    # Little's test is defined by the unregularized fit, so remove the variance floor that rounding implies.
    columns = tuple(replace(column, coding=replace(column.coding, step=0.0)) for column in schema.columns)
    schema = replace(schema, columns=columns)
    model = MixtureModel.from_schema(schema, 1, "full", MixturePrior(0.0, 0.0))
    problem = EMProblem(model, Dataset(encode_table(adapter, schema)))
    parameters = run_em(problem, model.make_pooled_parameters(1), _STOPPING).parameters
    means, covariances = FittedMixture(schema, "full", parameters).compute_numeric_moments()
    return means[0], covariances[0]


def _run_little_test(values: FloatArray) -> _LittleTest:
    """Compare the means of each missingness pattern in `values` (n_rows, n_columns) with the overall means."""
    values = values[~np.isnan(values).all(axis=1)]
    is_missing = np.isnan(values)
    if not is_missing.any() or values.shape[1] < 2:
        return _LittleTest()
    mean, covariance = _estimate_normal_moments(values)
    statistic = 0.0
    df = -values.shape[1]
    pattern_keys = compute_row_keys(is_missing.T.astype(np.uint8))
    order = np.argsort(pattern_keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(pattern_keys[order])) + 1):
        is_observed = ~is_missing[rows[0]]
        scales = np.sqrt(covariance.diagonal()[is_observed])
        differences = (values[rows].mean(axis=0) - mean)[is_observed] / scales
        correlation = covariance[np.ix_(is_observed, is_observed)] / np.outer(scales, scales)
        statistic += len(rows) * differences @ np.linalg.solve(correlation, differences)
        df += int(is_observed.sum())
    return _LittleTest(float(statistic), df, float(chdtrc(df, statistic)) if df > 0 else np.nan)


def _test_association(is_missing: BoolArray, predictor: FloatArray, is_categorical: bool) -> tuple[float, float]:
    """Return the strength of the association between `is_missing` and `predictor`, and its score-test p-value."""
    is_observed = ~np.isnan(predictor)
    indicator = is_missing[is_observed].astype(np.float64)
    predictor = predictor[is_observed]
    if not len(indicator) or not indicator.var() or not predictor.var():
        return 0.0, 1.0
    if is_categorical:
        level_indices = np.unique(predictor, return_inverse=True)[1]
        level_totals = sum_by_group(level_indices, indicator - indicator.mean())
        r_squared = (level_totals**2 / sum_by_group(level_indices, None)).sum() / len(indicator) / indicator.var()
        df = int(level_indices.max())
    else:
        r_squared = np.corrcoef(indicator, predictor)[0, 1] ** 2
        df = 1
    return float(np.sqrt(r_squared)), float(chdtrc(df, len(indicator) * r_squared))


def _read_tested_columns(adapter: TableAdapter, schema: Schema) -> dict[int, FloatArray]:
    """Return the numeric values or level codes of the tested columns by column index, with NaN where missing."""
    columns = {index: adapter.read_numbers([index])[0] for index in schema.get_block_indices(NUMBERS)}
    for index in schema.get_block_indices(LEVELS):
        if len(schema.columns[index].levels) <= _MAX_TESTED_LEVELS:
            codes = adapter.get_factor(index).codes
            columns[index] = np.where(codes > 0, codes, np.nan)
    stride = adapter.n_rows // _MAX_TESTED_ROWS + 1
    return {index: columns[index][::stride] for index in sorted(columns)[:_MAX_TESTED_COLUMNS]}


def _list_associations(
    schema: Schema, columns: dict[int, FloatArray], missing_mask: BoolArray
) -> list[_MissingnessAssociation]:
    """Test the missingness of each of `columns` against each other one, and sort by adjusted p-value."""
    associations = []
    for index, values in columns.items():
        if not missing_mask[index].any():
            continue
        for predictor_index, predictor in columns.items():
            if predictor_index == index:
                continue
            is_categorical = bool(schema.columns[predictor_index].levels)
            strength, p_value = _test_association(np.isnan(values), predictor, is_categorical)
            adjusted_p_value = min(1.0, p_value * (len(columns) - 1))
            names = str(schema.names[index]), str(schema.names[predictor_index])
            associations.append(_MissingnessAssociation(*names, strength, adjusted_p_value))
    return sorted(associations, key=lambda association: (association.p_value, -association.strength))


def _build_mechanism_section(test: _LittleTest, associations: list[_MissingnessAssociation]) -> SummarySection:
    if test.p_value < _SIGNIFICANCE_LEVEL:
        conclusion = "the values are not missing completely at random"
    else:
        conclusion = "it compares only the means of numeric columns, and finds no difference"
    test_text = "Little's test does not apply."
    if test.df > 0:
        p_value = format_p_value(test.p_value)
        test_text = f"Little's test: chi-squared {test.statistic:.1f} on {test.df} df, p-value {p_value}; {conclusion}."
    rows = [
        [association.column, association.predictor, f"{association.strength:.2f}", format_p_value(association.p_value)]
        for association in associations[:_MAX_DISPLAYED_ROWS]
        if association.p_value < _SIGNIFICANCE_LEVEL
    ]
    association_table = TextTable(["missingness of", "predictor", "strength", "p"], rows, n_text_columns=2)
    parts: list[str | TextTable] = [
        test_text,
        association_table if rows else "No column significantly predicts the missingness of another.",
        "No test can rule out that missingness depends on the unobserved value itself (MNAR).",
    ]
    if rows:
        parts.insert(2, "Strength is the absolute correlation, or Cramér's V. Rows are sorted by adjusted p-value.")
    return SummarySection("missingness_mechanism", "Missingness mechanism", parts)


def missingness(table: TableLike | TableAdapter, *, column_types: ColumnTypes = None) -> Missingness:
    """Report a table's missing-value patterns, Little's MCAR test, and the predictors of each column's missingness.

    The tests use the first 60 usable columns and at most 100,000 evenly spaced rows. They can show that values are not
    missing completely at random, but cannot exclude that missingness depends on the unobserved value itself.

    Parameters
    ----------
    table : table of shape (n_rows, n_columns)
    column_types : str or dict, default=None

    Returns
    -------
    Missingness
    """
    with limit_threads(-1):
        adapter = open_table(table)
        schema = infer_schema(adapter, column_types, raw_numeric=True, quiet=True)
        adapter = schema.apply_parsers(adapter)
        missing_mask = build_missing_mask(adapter)
        columns = _read_tested_columns(adapter, schema)
        numeric_columns = [
            values
            for index, values in columns.items()
            if len(schema.columns[index].levels) <= 2 and np.nanvar(values) > 0
        ]
        test = _run_little_test(np.array(numeric_columns).T) if numeric_columns else _LittleTest()
    associations = _list_associations(schema, columns, missing_mask)
    patterns, counts = count_missing_patterns(missing_mask)
    labels = [
        ", ".join(str(adapter.names[index]) for index in np.flatnonzero(pattern))
        for pattern in patterns[:_MAX_PATTERNS]
    ]

    pattern_rows = [
        [label or "(nothing)", f"{count:,}", f"{count / adapter.n_rows:.1%}"]
        for label, count in zip(labels[:_MAX_DISPLAYED_ROWS], counts, strict=False)
    ]
    pattern_table = TextTable(["missing", "rows", "proportion"], pattern_rows)
    count_text = f"{len(counts):,}"
    if len(counts) > _MAX_DISPLAYED_ROWS:
        count_text = f"{_MAX_DISPLAYED_ROWS} most frequent of {count_text}"
    sections = [SummarySection("missing_patterns", f"Missing-value patterns ({count_text})", [pattern_table])]
    if missing_mask.any():
        sections.append(_build_mechanism_section(test, associations))
    pattern_frame = build_result_frame(schema.container, {"missing": labels, "n_rows": counts[:_MAX_PATTERNS]})
    association_columns = {
        name: [association[index] for association in associations]
        for index, name in enumerate(_MissingnessAssociation._fields)
    }
    return Missingness(
        sections,
        lambda: pattern_frame,
        patterns=pattern_frame,
        statistic=test.statistic,
        df=test.df,
        p_value=test.p_value,
        predictors=build_result_frame(schema.container, association_columns),
    )
