"""Present the frames that `gapmix.analysis` returns as summary sections and as sentences."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from gapmix.data.encoding.decoding import convert_rows_to_columns
from gapmix.report.frames import FrameRow, list_frame_rows
from gapmix.utils.summary import SummarySection, TextTable, tabulate_columns
from gapmix.utils.text import format_number, format_p_value
from gapmix.utils.typing import Frame

SIGNIFICANCE_LEVEL = 0.05
_SECTION_TITLES = {
    "fit_statistics": "Fit statistics",
    "standard_errors": "Standard errors and 95% intervals",
    "average_posteriors": "Mean posterior probability of each class, by assigned class",
    "classification_errors": "Probability of each assignment, by true class",
    "bivariate_residuals": "Largest bivariate residuals",
    "resamples": "Class stability (mean Jaccard index over bootstrap resamples)",
    "invariance_test": "Tests of measurement invariance across the groups",
}
_P_VALUE_STATISTICS = frozenset({"vlmr_p", "lmr_p", "blrt_p_value", "g_squared_p_value", "chi_squared_p_value"})
_DEFAULT_MAX_ROWS = 300
_MAX_ROWS = {"standard_errors": 1000, "bivariate_residuals": 10}
_MAX_DESCRIBED_EFFECTS = 6
# The sections whose table headers are the column names of a result frame, and never the user's text.
_FRAME_SECTION_KEYS = frozenset(
    {*_SECTION_TITLES, "odds_ratios", "covariates", "outcomes", "tests", "pairs", "slopes", "imputation_diagnostics"}
)
_HEADER_LABELS = {
    "component": "class",
    "first": "first class",
    "second": "second class",
    "std_error": "standard error",
    "p_value": "p-value",
    "wald": "Wald statistic",
    "rhat": "R-hat",
    "drawn_mean": "imputed mean",
    "drawn_sd": "imputed SD",
    "observed_sd": "observed SD",
}


def join_words(words: Sequence[object]) -> str:
    """Return `words` as an English list, such as "a, b and c"."""
    *leading_words, last_word = map(str, words)
    return f"{', '.join(leading_words)} and {last_word}" if leading_words else last_word


def relabel_headers(section: SummarySection) -> SummarySection:
    """Return `section` with words in place of the column names of a result frame, such as "std_error"."""
    if section.key not in _FRAME_SECTION_KEYS:
        return section
    parts = [
        replace(part, header=[_HEADER_LABELS.get(name, name.replace("_", " ")) for name in part.header])
        if isinstance(part, TextTable)
        else part
        for part in section.parts
    ]
    return section._replace(parts=parts)


def find_reference_class(odds_rows: Sequence[FrameRow]) -> int:
    """Return the reference class of a table of odds ratios, which is the only class without rows."""
    components = {row["component"] for row in odds_rows}
    return next(index for index in count() if index not in components)


def drop_intercept_rows(odds_rows: Sequence[FrameRow]) -> list[FrameRow]:
    """Return a table of odds ratios without the intercept, which is the first term of each class."""
    return [row for row in odds_rows if row["column"] != odds_rows[0]["column"]]


def _format_statistic(name: str, value: object) -> object:
    """Format a p-value of a transposed table, where `tabulate_columns` cannot recognize it by the column name."""
    return format_p_value(value) if isinstance(value, float) and name in _P_VALUE_STATISTICS else value


def build_result_section(key: str, frame: Frame) -> SummarySection:
    """Return the section for an analysis result. `key` is "odds_ratios" or a key of `_SECTION_TITLES`."""
    rows = list_frame_rows(frame)
    if key == "odds_ratios":
        title = f"Covariates: odds of each class against class {find_reference_class(rows)}"
    else:
        title = _SECTION_TITLES[key]
    columns: dict[str, list[object]]
    if key == "fit_statistics":  # transposed, because there are more statistics than models
        statistic_names = [name for name in frame.columns if name != "n_components"]
        columns = {"": list(statistic_names)}
        columns |= {
            f"{row['n_components']} classes": [_format_statistic(name, row[name]) for name in statistic_names]
            for row in rows
        }
    else:
        columns = convert_rows_to_columns(rows) if rows else {name: [] for name in frame.columns}
    return SummarySection(key, title, [tabulate_columns(columns, _MAX_ROWS.get(key, _DEFAULT_MAX_ROWS))])


def describe_odds_ratios(odds_ratios: Frame) -> list[str]:
    """Return a sentence for each of the most significant covariate effects on class membership."""
    rows = list_frame_rows(odds_ratios)
    reference_class = find_reference_class(rows)
    significant_rows = [
        row for row in drop_intercept_rows(rows) if row["p_value"] is not None and row["p_value"] < SIGNIFICANCE_LEVEL
    ]
    sentences = []
    for row in sorted(significant_rows, key=lambda row: row["p_value"])[:_MAX_DESCRIBED_EFFECTS]:
        condition = f"Where {row['column']} is {row['level']}" if row["level"] else f"Per unit of {row['column']}"
        ratio, low, high = (format_number(row[name], 3) for name in ("odds_ratio", "odds_ratio_low", "odds_ratio_high"))
        sentences.append(
            f"{condition}, the odds of class {row['component']} against class {reference_class} are "
            f"{ratio} times as high (95% interval {low} to {high})."
        )
    return sentences or ["No covariate has a significant effect on class membership."]
