"""The plot of a distal outcome by latent class."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes

from gapmix.report.frames import FrameRow
from gapmix.report.plots.axes import add_legend, format_label, get_series_style, prepare_axes

_MAX_PLOTTED_LEVELS = 6


def select_outcome_levels(rows: Sequence[FrameRow]) -> list[str | None]:
    """Return the levels to plot: None for a numeric outcome, the second of two levels, or else the most frequent."""
    totals: Counter[str | None] = Counter()
    for row in rows:
        totals[row["level"]] += row["mean"]
    if len(totals) == 2:
        return list(totals)[1:]
    top_levels = dict(totals.most_common(_MAX_PLOTTED_LEVELS))
    return [level for level in totals if level in top_levels]


def draw_outcome_by_class(rows: Sequence[FrameRow], ax: Axes) -> None:
    """Draw the estimates and intervals in `rows`, which are the rows of `ThreeStep.outcomes` for one outcome."""
    prepare_axes(ax)
    levels = select_outcome_levels(rows)
    for index, level in enumerate(levels):
        estimates = [
            [row[name] for name in ("component", "mean", "low", "high")] for row in rows if row["level"] == level
        ]
        components, means, low, high = np.array(estimates, dtype=float).T
        y = components + 0.7 * ((index + 0.5) / len(levels) - 0.5)
        style = get_series_style(index)
        ax.plot(means, y, linestyle="none", markersize=5, label=format_label(level, 20), **style)
        ax.hlines(y, low, high, color=style["color"])
    name = format_label(rows[0]["column"], 24)
    if levels == [None]:
        ax.set_xlabel(f"mean of {name}")
    elif len(levels) == 1:
        ax.set_xlabel(f"proportion with {name} = {format_label(levels[0], 14)}")
    else:
        ax.set_xlabel(f"proportion at each level of {name}")
        add_legend(ax)
    class_indices = sorted({row["component"] for row in rows})
    ax.set_yticks(class_indices, [f"class {index}" for index in class_indices])
    ax.set_yticks(np.array(class_indices[1:]) - 0.5, minor=True)
    ax.grid(axis="y", which="minor", color="#dddddd")
    ax.tick_params(axis="y", which="both", length=0)
    ax.set_ylim(class_indices[-1] + 0.5, class_indices[0] - 0.5)
