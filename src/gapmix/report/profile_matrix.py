"""Select, color and format the rows of a class profile, for line plots and heatmaps."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.colors import to_hex

from gapmix.mixture.summary.profile import ClassProfile, ProfileRow
from gapmix.utils.text import format_number, remove_roundoff
from gapmix.utils.typing import FloatArray

# With more rows or classes than these, the lines of a profile plot cross too often to be followed.
_MAX_LINE_PLOT_ROWS = 12
_MAX_LINE_PLOT_CLASSES = 4
_MAX_LEVELS_PER_COLUMN = 3  # applies only if rows must be omitted
_SATURATING_EFFECT_SIZE = 1.5
_MAX_COLOR_INTENSITY = 0.62  # keeps black text legible on every cell
_MIN_DIGITS = 3
_MAX_DIGITS = 8


class ProfileScale(Enum):
    """The axis that all rows of a profile share."""

    PROBABILITY = auto()
    ITEM_MEAN = auto()
    STANDARDIZED = auto()


class HeatmapCell(NamedTuple):
    """The text of a heatmap cell, and its background as a hexadecimal color."""

    text: str
    color: str


def compute_item_moments(profile: ClassProfile, column_index: int) -> tuple[FloatArray, FloatArray]:
    """Return an ordered column's mean and variance in each class. Levels that are not numbers score 1, 2 and so on."""
    column, marginal = profile.schema.columns[column_index], profile.marginals[column_index]
    if not column.is_categorical:
        return marginal.compute_moments()
    probabilities = marginal.bin_probabilities[:, column.level_order]
    ranks = np.arange(1.0, len(column.levels) + 1)
    means = probabilities @ ranks
    return means, np.maximum(probabilities @ ranks**2 - means**2, 0)


def _build_mean_rank_row(profile: ClassProfile, column_index: int) -> ProfileRow:
    levels = profile.schema.columns[column_index].ordered_levels
    means, variances = compute_item_moments(profile, column_index)
    deviations = means - profile.mixing_weights @ means
    overall_sd = np.sqrt(profile.mixing_weights @ (variances + deviations**2) + 1e-300)
    title = profile.schema.format_column_title(column_index)
    return ProfileRow(
        name=f"{title} (1 = {levels[0]}, {len(levels)} = {levels[-1]})",
        column_index=column_index,
        level=None,
        values=means,
        effect_sizes=deviations / overall_sd,
        relative_sds=np.sqrt(variances) / overall_sd,
    )


def _list_profile_rows(profile: ClassProfile) -> list[ProfileRow]:
    """Return `profile.list_rows()`, with a single mean in place of the levels of each ordered column."""
    rows: list[ProfileRow] = []
    for row in profile.list_rows():
        column = profile.schema.columns[row.column_index]
        if not (column.is_categorical and column.is_ordered and len(column.levels) > 2):
            rows.append(row)
        elif not rows or rows[-1].column_index != row.column_index:
            rows.append(_build_mean_rank_row(profile, row.column_index))
    return rows


def _select_rows(rows: list[ProfileRow], mixing_weights: FloatArray, max_rows: int) -> list[ProfileRow]:
    """Return the `max_rows` rows that differ most between the classes, in their original order.

    Each column's first `_MAX_LEVELS_PER_COLUMN` levels precede the further levels of any column.
    """
    ranking = np.argsort([-(mixing_weights @ row.effect_sizes**2) for row in rows], kind="stable").tolist()
    level_counts: Counter[int] = Counter()
    is_deferred = {}
    for index in ranking:
        level_counts[rows[index].column_index] += 1
        is_deferred[index] = level_counts[rows[index].column_index] > _MAX_LEVELS_PER_COLUMN
    ranking.sort(key=is_deferred.__getitem__)
    return [rows[index] for index in sorted(ranking[:max_rows])]


def _detect_scale(profile: ClassProfile, rows: list[ProfileRow]) -> ProfileScale:
    if all(row.level is not None for row in rows):
        return ProfileScale.PROBABILITY
    columns = [profile.schema.columns[row.column_index] for row in rows]
    are_items = all(row.level is None for row in rows) and all(column.coding.is_enumerated for column in columns)
    if are_items and len({tuple(column.ordered_levels) for column in columns}) == 1:
        return ProfileScale.ITEM_MEAN
    return ProfileScale.STANDARDIZED


def _format_means(means: FloatArray) -> list[str]:
    """Format `means` with the same number of decimals, and with enough digits to show their range."""
    max_abs_value = float(np.abs(means).max())
    if not 1e-3 < max_abs_value < 1e15:
        return [format_number(remove_roundoff(mean, max_abs_value), _MIN_DIGITS) for mean in means]
    magnitude = int(np.floor(np.log10(max_abs_value)))
    value_range = remove_roundoff(float(np.ptp(means)), max_abs_value) or max_abs_value
    digits = min(max(magnitude - int(np.floor(np.log10(value_range))) + 1, _MIN_DIGITS), _MAX_DIGITS)
    decimals = max(digits - 1 - magnitude, 0)
    separator = "," if max_abs_value >= 10_000 else ""  # a year has none
    return [f"{mean:z{separator}.{decimals}f}" for mean in means]


@dataclass(frozen=True, kw_only=True)
class ProfileMatrix:
    """The means and level probabilities that a figure shows for each class.

    Attributes
    ----------
    rows : list of ProfileRow
    n_available_rows : int
        The number of rows before `max_rows` was applied.
    mixing_weights : ndarray of shape (n_components,)
    scale : ProfileScale
    """

    rows: list[ProfileRow]
    n_available_rows: int
    mixing_weights: FloatArray
    scale: ProfileScale

    @classmethod
    def from_profile(cls, profile: ClassProfile, max_rows: int) -> Self:
        """Select the `max_rows` rows of `profile` that differ most between the classes."""
        all_rows = _list_profile_rows(profile)
        rows = _select_rows(all_rows, profile.mixing_weights, max_rows)
        return cls(
            rows=rows,
            n_available_rows=len(all_rows),
            mixing_weights=profile.mixing_weights,
            scale=_detect_scale(profile, rows),
        )

    @property
    def requires_heatmap(self) -> bool:
        """Whether there are too many rows or classes for a line plot."""
        return len(self.rows) > _MAX_LINE_PLOT_ROWS or len(self.mixing_weights) > _MAX_LINE_PLOT_CLASSES

    @property
    def color_label(self) -> str:
        """The quantity that determines the color of a cell."""
        return "probability" if self.scale is ProfileScale.PROBABILITY else "standard deviations from the overall mean"

    def _compute_color(self, value: float) -> str:
        """Return the color of a probability or an effect size, depending on `scale`."""
        if self.scale is ProfileScale.PROBABILITY:
            return to_hex(colormaps["Blues"](_MAX_COLOR_INTENSITY * value))
        intensity = _MAX_COLOR_INTENSITY * np.clip(value / _SATURATING_EFFECT_SIZE, -1, 1)
        return to_hex(colormaps["RdBu_r"](0.5 + intensity / 2))

    def list_cells(self, row: ProfileRow) -> list[HeatmapCell]:
        """Return the heatmap cell of each class in `row`."""
        texts = _format_means(row.values) if row.level is None else [f"{value:.0%}" for value in row.values]
        color_values = row.values if self.scale is ProfileScale.PROBABILITY else row.effect_sizes
        return [HeatmapCell(text, self._compute_color(value)) for text, value in zip(texts, color_values, strict=True)]

    def list_color_key(self) -> list[HeatmapCell]:
        """Return evenly spaced values of `color_label`, with their colors."""
        if self.scale is ProfileScale.PROBABILITY:
            return [HeatmapCell(f"{value:.0%}", self._compute_color(value)) for value in np.linspace(0, 1, 5)]
        values = np.linspace(-_SATURATING_EFFECT_SIZE, _SATURATING_EFFECT_SIZE, 7)
        return [HeatmapCell(f"{value:+g}" if value else "0", self._compute_color(value)) for value in values]
