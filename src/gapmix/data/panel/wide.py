"""Read a wide table, which has one row per subject and columns for each wave, as a long table."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gapmix.data.adapters.base import ContentType, TableAdapter
from gapmix.data.adapters.views import ColumnSelection
from gapmix.data.detection.result import split_name_words
from gapmix.data.factor import Factor, Level, as_level
from gapmix.data.panel.timeline import Timeline, is_year_first_date_column
from gapmix.data.parsing.spellings import merge_spellings
from gapmix.utils.errors import InputError
from gapmix.utils.records import stored
from gapmix.utils.text import format_list
from gapmix.utils.typing import Array, ColumnName
from gapmix.utils.validation import make_unknown_name_error

# In order of precedence: a number that is marked as a wave comes before a bare one, which may be an item number.
_WAVE_NAME_PATTERNS = (
    r"(?P<stem>.*?[^_. ])[_. ](?:t|w|wave|time)[_. ]?(?P<wave>\d+)",
    r"(?:t|w|wave|time)(?P<wave>\d+)[_. ]?(?P<stem>[^\W\d_].*)",
    r"(?P<stem>.*?[^\d_. ])[_. ]?(?P<wave>\d+)",
)
_TIME_WORDS = {"pre", "post", "pretest", "posttest", "baseline", "before", "after", "followup"}


@stored("wide", "columns names times wave_names")
class WideLayout(NamedTuple):
    """The mapping from the columns of a wide table to those of its long format.

    Attributes
    ----------
    columns : dict
        For each long column, the name of the wide column at each wave. A time-invariant column repeats its name.
    names : tuple
        The names of all columns of the wide table.
    times, wave_names : tuple
        The time and the label of each wave.
    """

    columns: dict[ColumnName, tuple[ColumnName, ...]]
    names: tuple[ColumnName, ...]
    times: tuple[float, ...]
    wave_names: tuple[str, ...]

    def to_long(self, adapter: TableAdapter, model_name: str) -> tuple[TableAdapter, Timeline]:
        """Return a long view of the wide table in `adapter`, sorted by subject, and its timeline."""
        names = adapter.names
        if adapter.container == "numpy" or not all(isinstance(name, str) for name in self.names):
            if len(names) != len(self.names):
                raise InputError(
                    f"X has {len(names)} features, but {model_name} is expecting {len(self.names)} features as input."
                )
            names = self.names
        wide_indices = [[_find_column_index(name, names) for name in by_wave] for by_wave in self.columns.values()]
        subjects = np.arange(adapter.n_rows).repeat(len(self.times))
        timeline = Timeline(
            subjects=subjects,
            times=np.tile(self.times, adapter.n_rows),
            order=np.arange(len(subjects)),
            names=dict(zip(self.times, self.wave_names, strict=True)),
        )
        return _LongView(adapter, list(self.columns), wide_indices), timeline


def _find_column_index(name: ColumnName, names: Sequence[ColumnName]) -> int:
    if name not in names:
        raise make_unknown_name_error("column", name, names)
    return names.index(name)


class _LongView(ColumnSelection):
    """A view in which column ``i`` interleaves the columns ``wide_indices[i]`` of `base`."""

    def __init__(self, base: TableAdapter, names: list[ColumnName], wide_indices: list[list[int]]) -> None:
        super().__init__(base, names, [indices[0] for indices in wide_indices])
        self.n_rows = base.n_rows * len(wide_indices[0])
        self._wide_indices = wide_indices

    def get_content_type(self, column_index: int) -> ContentType:
        for index in self._wide_indices[column_index]:
            if not self.base.get_missing_mask(index).all() and self.base.get_content_type(index) != "numbers":
                return self.base.get_content_type(index)
        return "numbers"

    def get_stored_numbers(self, column_index: int) -> Array | None:
        indices = self._wide_indices[column_index]
        columns = [numbers for numbers in map(self.base.get_stored_numbers, indices) if numbers is not None]
        return np.column_stack(columns).ravel() if len(columns) == len(indices) else None

    def _factorize_column(self, column_index: int) -> Factor:
        factors = [self.base.get_factor(index) for index in self._wide_indices[column_index]]
        levels_by_wave = [list(map(as_level, factor.values)) for factor in factors]
        canonical_levels = _match_levels_across_waves(levels_by_wave)
        value_by_level = {
            canonical_levels.get(level, level): canonical_levels.get(level, value)
            for factor, levels in zip(factors, levels_by_wave, strict=True)
            for value, level in zip(factor.values, levels, strict=True)
        }
        index_by_level = {level: index for index, level in enumerate(value_by_level)}
        index_by_level |= {level: index_by_level[canonical] for level, canonical in canonical_levels.items()}
        indices_by_wave = [
            np.array([-1, *(index_by_level[level] for level in levels)])[factor.codes]
            for factor, levels in zip(factors, levels_by_wave, strict=True)
        ]
        return Factor.from_indices(np.column_stack(indices_by_wave).ravel(), list(value_by_level.values()))


def _match_levels_across_waves(levels_by_wave: list[list[Level]]) -> dict[Level, Level]:
    """Map each text level to its spelling in an earlier wave, or to the number that another wave holds for it."""
    texts = list(dict.fromkeys(level for levels in levels_by_wave for level in levels if isinstance(level, str)))
    numbers = {str(level): level for levels in levels_by_wave for level in levels if not isinstance(level, str)}
    canonical_levels: dict[Level, Level] = {text: numbers[text] for text in texts if text in numbers}
    if len(texts) > max(map(len, levels_by_wave)):
        canonical_levels |= merge_spellings(texts, range(len(texts), 0, -1)).items()
    return canonical_levels


def _parse_wave_name(name: ColumnName) -> tuple[str, int] | None:
    """Split a column `name` such as "mood_2", "mood.t2" or "w2_item3" into its stem and wave, or return None."""
    for pattern in _WAVE_NAME_PATTERNS:
        if match := re.fullmatch(pattern, str(name), re.IGNORECASE):
            return match["stem"], int(match["wave"])
    return None


def _infer_waves_from_names(names: Sequence[ColumnName]) -> dict[Level, list[ColumnName]]:
    """Return the column `names` of each wave. If all names are numbers, as in a pivot table, they are the times."""
    if all(isinstance(as_level(name), int | float) or re.fullmatch(r"\d+(\.\d+)?", str(name)) for name in names):
        time_by_name = {name: float(as_level(name)) for name in names}
        return {as_level(time_by_name[name]): [name] for name in sorted(names, key=time_by_name.__getitem__)}
    if not all(isinstance(name, str) for name in names):
        return {index: [name] for index, name in enumerate(names)}
    names_by_stem: dict[str, dict[int, ColumnName]] = defaultdict(dict)
    for name in names:
        if parsed_name := _parse_wave_name(name):
            stem, wave = parsed_name
            names_by_stem[stem][wave] = name
    repeated = {stem: by_wave for stem, by_wave in names_by_stem.items() if len(by_wave) > 1}
    are_stems_times = len(_TIME_WORDS & {*split_name_words(stem) for stem in repeated}) > 1
    if are_stems_times or len({frozenset(by_wave) for by_wave in repeated.values()}) != 1:
        raise InputError(
            "Specify subject and time for a long table. For a wide table, name each item's columns like mood_1 and "
            "mood_2, with the same waves for all items, or list each wave's columns in waves."
        )
    waves = sorted(next(iter(repeated.values())))
    return {wave: [by_wave[wave] for by_wave in repeated.values()] for wave in waves}


def _infer_item_name(names: Sequence[ColumnName]) -> ColumnName:
    """Return the long column name of an item, given the `names` of its wide columns."""
    if parsed_name := _parse_wave_name(names[0]):
        return parsed_name[0]
    prefixes = {re.split(r"[_. ](?=[^_. ]*$)", str(name))[0] for name in names}
    if len(prefixes) == 1:
        return prefixes.pop()
    return "value" if str(names[0])[:1].isdigit() else names[0]


def build_wide_layout(
    names: Sequence[ColumnName], waves: object, constants: Sequence[ColumnName], needs_distances: bool
) -> WideLayout:
    """Validate `waves` and return the layout of a wide table.

    Parameters
    ----------
    names : sequence of hashable
        The names of all columns.
    waves : list, dict or None
        The column or columns of each wave, by time if a dict. None infers them from `names`.
    constants : sequence of hashable
        The names of the time-invariant columns.
    needs_distances : bool
        Whether the times must be on an interval scale, as for growth curves.
    """
    if waves is None:
        waves = _infer_waves_from_names([name for name in names if name not in constants])
    if not isinstance(waves, Iterable):
        raise InputError(f"waves must be a list or dict of each wave's columns, or None; got {waves!r}.")
    columns_by_wave = dict(waves if isinstance(waves, Mapping) else enumerate(waves))
    wave_columns = [list(entry) if isinstance(entry, list | tuple) else [entry] for entry in columns_by_wave.values()]
    n_columns = sum(map(len, wave_columns))
    if len(wave_columns) < 2 or len(set(map(len, wave_columns))) != 1:
        raise InputError(
            "A wide table needs two waves or more, each with the same number of columns; "
            f"got n_features = {n_columns} in {len(wave_columns)}."
        )
    has_numeric_times = all(re.fullmatch(r"-?\d+(\.\d+)?", str(as_level(key))) for key in columns_by_wave)
    times = [float(key) if has_numeric_times else float(index) for index, key in enumerate(columns_by_wave)]
    if needs_distances and (not has_numeric_times or is_year_first_date_column(np.array(times))):
        raise InputError(
            f"It is unknown how far apart the waves {format_list(columns_by_wave, 4)} are. Pass waves as a dict whose "
            "keys are their times, such as months since the first wave."
        )
    if len({*columns for columns in wave_columns}) < n_columns or sorted(set(times)) != times:
        raise InputError(f"waves must be in the order of time, and name no column twice; got {waves!r}.")
    item_columns = list(zip(*wave_columns, strict=True))
    item_names = [_infer_item_name(columns) for columns in item_columns]
    if len({*item_names, *constants}) < len(item_names) + len(constants):
        item_names = wave_columns[0]
    columns = dict(zip(item_names, item_columns, strict=True))
    columns |= {name: (name,) * len(wave_columns) for name in constants}
    return WideLayout(columns, tuple(names), tuple(times), tuple(map(str, columns_by_wave)))
