"""The report on an imputation, and the chapter on missing-value patterns that other reports include."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from gapmix.analysis.missing_data.patterns import build_missing_mask, missingness, open_parsed_table
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.factory import open_table
from gapmix.data.adapters.views import ColumnSelection, ParsedView
from gapmix.data.schema.matching import match_columns
from gapmix.data.schema.schema import Schema
from gapmix.imputation.multiple.result import Imputations
from gapmix.imputation.multiple.thresholds import THRESHOLDS
from gapmix.report import plot
from gapmix.report.frames import list_frame_rows
from gapmix.report.page import MAX_FIGURES_PER_TYPE, FigureSpec, ReportChapter, ReportPage
from gapmix.utils.errors import InputError
from gapmix.utils.summary import SummarySection
from gapmix.utils.text import format_count, format_list, format_number
from gapmix.utils.typing import Frame, TableLike

_MAX_PATTERN_COLUMNS = 30
_MAX_PATTERNS = 14


def build_missing_value_chapter(adapter: TableAdapter | None) -> ReportChapter:
    """Return the chapter on missing-value patterns, which has no figure without a table or a missing value."""
    figures = []
    if adapter is not None and not adapter.is_sparse:
        n_incomplete_columns = int(build_missing_mask(open_parsed_table(adapter)).any(axis=1).sum())
        if n_incomplete_columns:
            figures.append(
                FigureSpec(
                    "The most frequent missing-value patterns",
                    "Each vertical strip is a set of rows that lack the same (dark) columns, and each percentage is "
                    "the proportion of a column that is missing.",
                    partial(plot.holes, adapter, max_patterns=_MAX_PATTERNS, max_columns=_MAX_PATTERN_COLUMNS),
                    height=1.0 + 0.2 * min(n_incomplete_columns, _MAX_PATTERN_COLUMNS),
                )
            )
    return ReportChapter(
        title="Missing values", figures=figures, section_keys=("missing_patterns", "missingness_mechanism")
    )


def _count_imputed_cells(schema: Schema, original: TableAdapter, completed: TableAdapter) -> dict[int, int]:
    """Return the number of imputed cells by column index, in descending order, omitting columns without any."""
    counts = {
        index: int(np.count_nonzero(original.get_missing_mask(index) & ~completed.get_missing_mask(index)))
        for index in range(len(schema.names))
    }
    return {index: counts[index] for index in sorted(counts, key=lambda index: -counts[index]) if counts[index]}


def _describe_expected_errors(schema: Schema, errors: Frame, counts: Mapping[int, int]) -> list[str]:
    """Return a sentence on the expected error of each of the most imputed columns, from `Imputer.errors_`."""
    rows_by_name = {row["column"]: row for row in list_frame_rows(errors)}
    sentences = []
    for index, count in list(counts.items())[:MAX_FIGURES_PER_TYPE]:
        row = rows_by_name.get(str(schema.names[index]))
        if row is None or row["error"] is None or row["simple_error"] is None:
            continue
        error, simple_error = (
            format_number(row[name], 3) if row["metric"] == "rmse" else f"{row[name]:.1%}"
            for name in ("error", "simple_error")
        )
        metric, baseline = ("RMSE", "mean") if row["metric"] == "rmse" else ("misclassification rate", "mode")
        sentences.append(
            f"For {row['column']} ({format_count(count, 'imputed value')}), the expected {metric} is {error}, "
            f"compared with {simple_error} for imputing the {baseline}."
        )
    return sentences


def _describe_imputed_counts(schema: Schema, counts: Mapping[int, int], n_rows: int) -> str:
    if not counts:
        return "No value was imputed, and the table is unchanged."
    index, count = next(iter(counts.items()))
    return (
        f"The imputation replaced {format_count(sum(counts.values()), 'missing value')}, in {len(counts)} of "
        f"{format_count(len(schema.names), 'column')}, and left the observed values unchanged. The column with the "
        f"most is {schema.names[index]} ({count / n_rows:.1%} of {format_count(n_rows, 'row')})."
    )


def _describe_convergence(imputations: Imputations) -> tuple[list[str], bool]:
    """Return a finding on R-hat, unless there are too few chains to estimate it, and False if R-hat is too high."""
    r_hats = {name: r_hat for name, r_hat in imputations.rhat.items() if r_hat is not None and r_hat > 0}
    if not r_hats or len(imputations) < THRESHOLDS.min_chains_for_r_hat:
        return [], True
    names = sorted(r_hats, key=lambda name: -r_hats[name])
    max_r_hat = r_hats[names[0]]
    evidence = f"the highest R-hat is {max_r_hat:.2f}, and at most {THRESHOLDS.converged_r_hat} is acceptable"
    if max_r_hat > THRESHOLDS.warning_r_hat:
        failed_names = format_list(name for name in names if r_hats[name] > THRESHOLDS.warning_r_hat)
        return [f"The chains have not converged for {failed_names}: {evidence}. Increase max_iter."], False
    if max_r_hat > THRESHOLDS.converged_r_hat:
        return [f"Convergence is borderline for {names[0]!r}: {evidence}. Check the plot of its chains."], True
    return [f"The chains appear to have converged: {evidence}."], True


def _build_convergence_chapter(imputations: Imputations) -> ReportChapter:
    figures = []
    if imputations.trace:
        title = "Chains of the column with the highest R-hat"
        caption = "Each line leads to one completed table, and converged lines overlap and have no trend."
        figures.append(FigureSpec(title, caption, partial(plot.trace, imputations), height=2.5))
    return ReportChapter(title="Convergence", figures=figures)


def build_imputation_page(
    schema: Schema,
    adapter: TableAdapter,
    completed_tables: Sequence[TableLike],
    *,
    sections: Sequence[SummarySection],
    errors: Frame | None,
) -> ReportPage:
    """Return the report on the `completed_tables` of the table in `adapter`. `errors` is `Imputer.errors_`, if any."""
    original = match_columns(schema, adapter, "the imputation")
    completed = [match_columns(schema, open_table(table), "the imputation") for table in completed_tables]
    if completed[0].n_rows != original.n_rows:
        raise InputError(
            f"X must be the table that was imputed, which has {completed[0].n_rows:,} rows; got {original.n_rows:,}."
        )
    counts = _count_imputed_cells(schema, original, completed[0])
    findings = [_describe_imputed_counts(schema, counts, original.n_rows)]
    convergence_chapters = []
    if isinstance(completed_tables, Imputations):
        findings.append(
            f"There are {len(completed)} completed tables, whose differences reflect the uncertainty about the missing "
            "values. Analyze each, and pool the results by Rubin's rules."
        )
        convergence_findings, has_converged = _describe_convergence(completed_tables)
        findings = findings + convergence_findings if has_converged else convergence_findings + findings
        convergence_chapters.append(_build_convergence_chapter(completed_tables))
    elif counts:
        findings.append(
            "Each imputed value is a single prediction, so imputed values vary less than real ones. For tests and "
            "confidence intervals, use multiple imputation (multiple_impute, or gapmix impute -m)."
        )
    error_statements = [] if errors is None else _describe_expected_errors(schema, errors, counts)
    findings[1:1] = error_statements[:1]
    if counts:
        findings.append(
            "Unless a sensitivity adjustment (delta) was specified, the values were assumed to be missing at random "
            "(MAR), given the other columns. The data cannot confirm this."
        )

    raw_original, *raw_completed = (ParsedView.from_adapter(table, {}) for table in (original, *completed))
    # The tables are aligned by now, but `set_output` may have given an array's columns other names.
    raw_completed = [ColumnSelection(table, original.names, range(len(original.names))) for table in raw_completed]
    figures = [
        FigureSpec(
            f"Observed and imputed values of {schema.names[index]}",
            "Check that the imputed values (orange) are plausible beside the observed ones (blue).",
            partial(plot.imputed, raw_original, raw_completed, raw_original.names[index]),
            height=2.5,
        )
        for index in list(counts)[:MAX_FIGURES_PER_TYPE]
    ]
    introduction = "The two distributions need not match: they differ wherever other columns predict missingness."
    if len(counts) > len(figures):
        introduction += f" The figures show the {len(figures)} columns with the most imputed values."
    chapters = [
        ReportChapter(
            title="Imputed values", introduction=introduction, figures=figures, section_keys=("imputation_diagnostics",)
        ),
        ReportChapter(
            title="Imputation accuracy",
            introduction="The errors were estimated by imputing observed values as if they were missing.",
            statements=error_statements,
            section_keys=("imputation_errors",),
        ),
        *convergence_chapters,
        build_missing_value_chapter(adapter),
    ]
    return ReportPage(
        title="Multiple imputation" if isinstance(completed_tables, Imputations) else "Imputation",
        findings=findings,
        chapters=chapters,
        sections=[*sections, *missingness(adapter).sections],
        schema=schema,
    )
