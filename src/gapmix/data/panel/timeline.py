"""Read the subject and time of each row of a long table."""

import datetime as dt
from typing import NamedTuple

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import is_ordered_dtype
from gapmix.data.detection.date_parser import SECONDS_PER_DAY, DateParser, detect_date_parser
from gapmix.data.factor import Factor, as_level
from gapmix.data.panel.thresholds import THRESHOLDS
from gapmix.data.parsing.date_grammar import ISO_DATE_TEXT
from gapmix.data.parsing.level_order import infer_level_order
from gapmix.data.schema.panel_spec import MAX_WAVES, PanelSpec
from gapmix.utils.errors import InputError
from gapmix.utils.text import format_list
from gapmix.utils.typing import FloatArray, IntArray

type _Times = tuple[FloatArray, dict[float, str], bool]  # the fields times, names and is_dated of a `Timeline`

_ISO_DATE_HINT = "Write dates as 2024-01-31."


class Timeline(NamedTuple):
    """The subjects and times of a long table.

    Attributes
    ----------
    subjects : ndarray of shape (n_rows,)
        Each row's subject index.
    times : ndarray of shape (n_rows,)
    order : ndarray of shape (n_rows,)
        The row indices sorted by subject, and then by time.
    names : dict of float to str
        The label of each time, if the input does not hold the times as numbers.
    is_dated : bool
        Whether the times are days since 1970-01-01.
    """

    subjects: IntArray
    times: FloatArray
    order: IntArray
    names: dict[float, str]
    is_dated: bool = False

    @property
    def has_time_labels(self) -> bool:
        """Whether the times are ordered labels, or the waves of a wide table."""
        return bool(self.names) and not self.is_dated

    @property
    def n_subjects(self) -> int:
        """The number of subjects."""
        return int(self.subjects.max()) + 1

    @property
    def consecutive_rows(self) -> IntArray:
        """The earlier and the later row of each consecutive pair within a subject, of shape (2, n_pairs)."""
        return np.array([self.order[:-1], self.order[1:]])[:, np.diff(self.subjects[self.order]) == 0]

    def infer_panel_spec(self, has_curves: bool) -> PanelSpec:
        """Return a spec with the waves that are common to the subjects, or else with the typical step between rows."""
        distinct_times = np.unique(self.times)
        panel = PanelSpec(
            waves=(),
            wave_names=(),
            earliest=float(distinct_times[0]),
            latest=float(distinct_times[-1]),
            is_dated=self.is_dated,
            rows_per_unit=len(self.times) / self.n_subjects,
        )
        earlier, later = self.times[self.consecutive_rows]
        has_common_times = len(distinct_times) <= MAX_WAVES and len(self.times) >= 2 * len(distinct_times)
        if has_common_times and (
            has_curves or self.has_time_labels or _has_markov_waves(distinct_times, earlier, later)
        ):
            names = tuple(self.names.get(time, str(as_level(time))) for time in distinct_times.tolist())
            return panel._replace(waves=tuple(distinct_times.tolist()), wave_names=names)
        panel = panel._replace(step=_estimate_step(later - earlier))
        if np.bincount(self.subjects).max() > min(MAX_WAVES, self.n_subjects):
            return panel._replace(is_long=True, rows_per_unit=1.0)
        return panel

    def compute_steps(self, panel: PanelSpec) -> IntArray:
        """Return each row's step index in its subject's Markov chain. Raise `InputError` if the times are irregular."""
        if panel.waves:
            return panel.find_wave_indices(self.times)
        earlier, later = self.consecutive_rows
        intervals = (self.times[later] - self.times[earlier]) / panel.step
        rounded_intervals = np.rint(intervals).clip(1)
        is_irregular = np.abs(intervals - rounded_intervals) > THRESHOLDS.step_tolerance
        if len(intervals) and (
            is_irregular.mean() > THRESHOLDS.max_irregular_fraction
            or rounded_intervals.mean() > THRESHOLDS.max_mean_interval
            or np.median(rounded_intervals) > THRESHOLDS.max_median_interval
        ):
            raise InputError(
                "The times are irregular, so the length of one step is unclear. Use each visit's number as the time, "
                "or round the times to waves."
            )
        cumulative_steps = np.zeros(len(self.times), dtype=np.intp)
        cumulative_steps[later] = rounded_intervals
        cumulative_steps[self.order] = cumulative_steps[self.order].cumsum()
        first_steps = np.full(self.n_subjects, cumulative_steps.max())
        np.minimum.at(first_steps, self.subjects, cumulative_steps)
        return cumulative_steps - first_steps[self.subjects]

    def fill_missing_within_subjects(self, cells: FloatArray) -> FloatArray:
        """Forward-fill and then backward-fill NaN in `cells`, of shape (n_rows, n_columns), within each subject."""
        sorted_cells = cells[self.order]
        sorted_subjects = self.subjects[self.order]
        row_indices = np.arange(len(sorted_cells))[:, None]
        for direction in (slice(None), slice(None, None, -1)):
            values, subjects = sorted_cells[direction], sorted_subjects[direction]
            last_observed = np.maximum.accumulate(np.where(np.isnan(values), 0, row_indices))
            is_same_subject = subjects[last_observed] == subjects[:, None]
            values[:] = np.where(is_same_subject, np.take_along_axis(values, last_observed, 0), np.nan)
        return sorted_cells[np.argsort(self.order)]


def _has_markov_waves(distinct_times: FloatArray, earlier: FloatArray, later: FloatArray) -> bool:
    """Return True if the pairs (`earlier`, `later`) cover every two adjacent times, and are often adjacent."""
    indices = distinct_times.searchsorted(earlier)
    adjacent_indices = indices[distinct_times[indices + 1] == later]
    is_covered = len(np.unique(adjacent_indices)) == len(distinct_times) - 1
    return is_covered and len(adjacent_indices) >= THRESHOLDS.min_adjacent_fraction * len(indices)


def _estimate_step(intervals: FloatArray) -> float:
    """Return the mean of the `intervals` that span a single step, or 1 if `intervals` is empty."""
    if not len(intervals):
        return 1.0
    median_step = np.median(intervals[intervals < 1.5 * np.quantile(intervals, 0.05, method="lower")])
    return float(intervals[intervals < (1 + THRESHOLDS.step_tolerance) * median_step].mean())


def extract_subject_values(name: str, values: FloatArray, subjects: IntArray) -> FloatArray:
    """Return each subject's observed value, or NaN. Raise `InputError`, naming `name`, if a subject has several."""
    subject_values = np.full(subjects.max() + 1, np.nan)
    is_observed = ~np.isnan(values)
    subject_values[subjects[is_observed]] = values[is_observed]
    conflicting_rows = np.flatnonzero(is_observed & (values != subject_values[subjects]))
    if len(conflicting_rows):
        raise InputError(
            f"{name} must have one value for each subject, but varies within the subject of row {conflicting_rows[0]} "
            "(counting from 0)."
        )
    return subject_values


def _convert_to_utc_days(value: dt.date | str) -> float:
    """Return a date, datetime or ISO string as days since 1970 in UTC. A naive value is taken to be in UTC."""
    if isinstance(value, str):
        value = dt.datetime.fromisoformat(value)
    timestamp = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=dt.UTC)).timestamp() / SECONDS_PER_DAY


def _is_year_last_date_column(numbers: FloatArray) -> bool:
    """Return True if `numbers` are dates like 7.1967 or 7011967, whose numeric order is not chronological."""
    digits = np.rint(numbers * 1e4) if (numbers % 1).any() else numbers
    years = digits % 10_000
    are_dates = len(digits) and ((digits > 10_000) & (digits < 32e6) & (years > 1900) & (years < 2100)).all()
    return bool(are_dates and np.ptp(years) and np.ptp(digits // 10_000))


def is_year_first_date_column(numbers: FloatArray) -> bool:
    """Return True if `numbers` are dates like 202312 or 20231231, whose differences are not durations."""
    month_multiplier = 1 if numbers.max(initial=0) < 1e6 else 100
    years, months, days = numbers // (100 * month_multiplier), numbers // month_multiplier % 100, numbers % 100
    is_valid_month = (numbers % 1 == 0) & (abs(years - 2000) < 100) & (months >= 1) & (months <= 12)
    return bool(len(numbers) and (is_valid_month & (days >= 1) & (days <= 31)).all())


def _read_numeric_times(adapter: TableAdapter, column_index: int, fitted_panel: PanelSpec | None) -> _Times:
    numbers = adapter.read_numbers([column_index])[0]
    observed_numbers = numbers[~np.isnan(numbers)]
    if (not fitted_panel or fitted_panel.is_dated) and is_year_first_date_column(observed_numbers):
        factor = Factor.from_array(numbers)
        parser = DateParser("%Y%m" if max(factor.values) < 1e6 else "%Y%m%d", "number")
        names = {parser.parse_literal(value): str(as_level(value)) for value in factor.values}
        return np.array([np.nan, *names])[factor.codes], names, True
    if _is_year_last_date_column(observed_numbers):
        raise InputError(
            f"Column {adapter.names[column_index]!r} seems to hold dates that end in the year. {_ISO_DATE_HINT}"
        )
    return numbers, {}, False


def _rank_time_labels(
    adapter: TableAdapter, column_index: int, labels: list[str], fitted_panel: PanelSpec | None, needs_distances: bool
) -> list[float]:
    """Return the rank of each of `labels`. Raise `InputError` if they have no known order, or if `needs_distances`."""
    dtype, categories = adapter.get_storage(column_index)
    if fitted_panel and fitted_panel.waves:
        ordered_labels = list(fitted_panel.wave_names)
    elif is_ordered_dtype(dtype):
        ordered_labels = list(map(str, categories))
    else:
        ordered_labels = [labels[index] for index in infer_level_order(labels) or ()]
    if needs_distances or not set(labels) <= set(ordered_labels):
        unknown = "how far apart they are" if needs_distances else "their order"
        raise InputError(
            f"Column {adapter.names[column_index]!r} has the times {format_list(labels, 4)}, "
            f"and {unknown} is unknown. Convert them to numbers. {_ISO_DATE_HINT}"
        )
    return [float(ordered_labels.index(label)) for label in labels]


def read_times(
    adapter: TableAdapter, column_index: int, fitted_panel: PanelSpec | None, needs_distances: bool
) -> _Times:
    """Convert a time column to numbers: dates and durations to days, and other labels to their ranks.

    Return the times, their labels, and whether they are dates. If `needs_distances`, ranks are not accepted.
    """
    if adapter.get_content_type(column_index) == "numbers":
        return _read_numeric_times(adapter, column_index, fitted_panel)
    factor = adapter.get_factor(column_index)
    labels = [str(as_level(value)).removesuffix(" 00:00:00") for value in factor.values]
    is_dated = all(
        isinstance(value, dt.date) or ISO_DATE_TEXT.fullmatch(label)
        for value, label in zip(factor.values, labels, strict=True)
    )
    may_parse_dates = needs_distances or not is_ordered_dtype(adapter.get_storage(column_index)[0])
    if is_dated:
        times = list(map(_convert_to_utc_days, factor.values))
    elif all(isinstance(value, dt.timedelta) for value in factor.values):
        return np.array([np.nan, *(value / dt.timedelta(days=1) for value in factor.values)])[factor.codes], {}, False
    elif all(isinstance(as_level(value), int | float) for value in factor.values):
        return np.array([np.nan, *map(float, factor.values)])[factor.codes], {}, False
    elif fitted_panel and fitted_panel.waves and set(labels) <= set(fitted_panel.wave_names):
        times = [fitted_panel.waves[fitted_panel.wave_names.index(label)] for label in labels]
        is_dated = fitted_panel.is_dated
    elif may_parse_dates and (parser := detect_date_parser(factor).parser):
        days = np.full(len(labels) + 1, np.nan)
        days[factor.codes] = parser.parse_column(adapter, column_index)
        times, is_dated = days[1:].tolist(), True
    else:
        times = _rank_time_labels(adapter, column_index, labels, fitted_panel, needs_distances)
    return np.array([np.nan, *times])[factor.codes], dict(zip(times, labels, strict=True)), is_dated


def read_timeline(
    adapter: TableAdapter,
    subject_index: int | None,
    time_index: int,
    fitted_panel: PanelSpec | None,
    needs_distances: bool,
) -> Timeline:
    """Read the timeline from the columns at `subject_index` and `time_index`.

    If `subject_index` is None, all rows belong to one subject.
    Raise `InputError` if a key is missing, or if a subject has the same time twice.
    """
    for index in (subject_index, time_index):
        if index is not None and (is_missing := adapter.get_missing_mask(index)).any():
            raise InputError(
                f"Column {adapter.names[index]!r} has a missing value in row {is_missing.argmax()} (counting from 0)."
            )
    times, names, is_dated = read_times(adapter, time_index, fitted_panel, needs_distances)
    if fitted_panel and fitted_panel.is_dated != is_dated:
        expected = "dates" if fitted_panel.is_dated else "no dates"
        raise InputError(f"Column {adapter.names[time_index]!r} must hold {expected}, as in the fit.")
    subject_factor = None if subject_index is None else adapter.get_factor(subject_index)
    codes = np.zeros(adapter.n_rows, dtype=np.intp) if subject_factor is None else subject_factor.codes
    subjects = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    is_sorted = ((np.diff(subjects) > 0) | ((np.diff(subjects) == 0) & (np.diff(times) > 0))).all()
    order = np.arange(len(times)) if is_sorted else np.lexsort((times, subjects))
    duplicates = np.flatnonzero((np.diff(subjects[order]) == 0) & (np.diff(times[order]) == 0))
    if len(duplicates):
        first, second = order[duplicates[0] : duplicates[0] + 2].tolist()
        owner = "The table" if subject_factor is None else f"Subject {as_level(subject_factor.to_objects()[first])!r}"
        time_label = names.get(times[first], as_level(times[first]))
        raise InputError(f"{owner} has the time {time_label} twice, in rows {first} and {second} (counting from 0).")
    return Timeline(subjects, times, order, names, is_dated)
