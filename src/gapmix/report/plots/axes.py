"""Axes setup, colors and label escaping that all plots share."""

import textwrap
from collections.abc import Iterable
from typing import TypedDict

lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.ticker import AutoLocator, MaxNLocator, ScalarFormatter

from gapmix.utils.text import escape_control_characters

# The Okabe-Ito palette, which is distinguishable with color blindness. Markers distinguish further series.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999", "#F0E442")
Z_95 = 1.96
_MARKERS = "os^Dv"
_MIN_SIDE_LEGEND_WIDTH = 5.0  # inches
_MAX_LEGEND_ROWS = 13
_MIN_SEPARATED_TICK = 1e4
_MAX_SEPARATED_TICK = 1e9
_LEGEND_LINE_LENGTH = 52  # characters
_LEGEND_HANDLE_LENGTH = 5  # characters


class SeriesStyle(TypedDict):
    """The Matplotlib keyword arguments that identify one series."""

    color: str
    marker: str


def prepare_axes(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure of the given size in inches, without top and right spines."""
    if ax is None:
        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_series_color(index: int) -> str:
    """Return the color of series `index`."""
    return COLORS[index % len(COLORS)]


def get_series_style(index: int) -> SeriesStyle:
    """Return the color and marker of series `index`."""
    return {"color": get_series_color(index), "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(ax: Axes, title: str | None = None, **options: float) -> None:
    """Add a legend to the right of `ax`, or above it in a narrow figure. `options` are passed to `Axes.legend`."""
    labels = ax.get_legend_handles_labels()[1]
    if ax.figure.bbox.width / ax.figure.dpi >= _MIN_SIDE_LEGEND_WIDTH:
        n_columns = 1 + len(labels) // _MAX_LEGEND_ROWS
        ax.legend(title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), ncols=n_columns, **options)
        return
    entry_length = max(map(len, labels), default=0) + _LEGEND_HANDLE_LENGTH
    ax.legend(
        title=title,
        frameon=False,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=max(_LEGEND_LINE_LENGTH // entry_length, 1),
        borderaxespad=0,
        columnspacing=1,
        handlelength=1.4,
        handletextpad=0.4,
        **options,
    )


def format_large_ticks(ax: Axes) -> None:
    """Give the default ticks of large numbers thousands separators, and space them out so that they do not overlap."""
    for axis in (ax.xaxis, ax.yaxis):
        locator, formatter = axis.get_major_locator(), axis.get_major_formatter()
        has_default_ticks = isinstance(locator, AutoLocator) and isinstance(formatter, ScalarFormatter)
        if has_default_ticks and _MIN_SEPARATED_TICK <= max(map(abs, axis.get_view_interval())) < _MAX_SEPARATED_TICK:
            axis.set_major_formatter(lambda value, _: f"{value:,.12g}")
            if axis is ax.xaxis:
                axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))


def format_label(value: object, max_length: int = 36) -> str:
    """Truncate user-supplied text, and escape it so that Matplotlib does not parse it as mathtext."""
    text = escape_control_characters(str(value))
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")


def format_wrapped_label(value: object, line_length: int = 26) -> str:
    """Return `format_label(value)` on at most two lines of about `line_length` characters."""
    lines = textwrap.wrap(escape_control_characters(str(value)), line_length)
    return "\n".join(format_label(line, line_length) for line in (*lines[:1], " ".join(lines[1:])) if line)


def format_labels(values: Iterable[object]) -> list[str]:
    """Apply `format_label` to each of `values`."""
    return [format_label(value) for value in values]
