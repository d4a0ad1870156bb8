"""Plots of probability distributions."""

from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes

from gapmix.distributions import Dirichlet
from gapmix.report.plots.axes import format_label, prepare_axes
from gapmix.utils.errors import InputError

_N_GRID_STEPS = 80
_GRID_OFFSET = 0.2  # keeps the grid off the boundary, where the density may be infinite


def dirichlet(distribution: Dirichlet, ax: Axes | None = None, *, names: Sequence[object] = (0, 1, 2)) -> Axes:
    """Plot the density of a three-level Dirichlet `distribution` on the simplex, with `names` at the corners."""
    if len(distribution.concentration) != 3:
        raise InputError(f"distribution must have three levels; got {len(distribution.concentration)}.")
    ax = prepare_axes(ax, 5, 4.2)
    corners = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    grid = [
        (first, second, _N_GRID_STEPS - first - second)
        for first in range(_N_GRID_STEPS + 1)
        for second in range(_N_GRID_STEPS + 1 - first)
    ]
    points = (np.array(grid) + _GRID_OFFSET) / (_N_GRID_STEPS + 3 * _GRID_OFFSET)
    density = np.exp(distribution.log_density(points))
    x, y = (points @ corners).T
    ax.tripcolor(x, y, density, cmap="cividis", shading="gouraud", vmin=0, vmax=np.quantile(density, 0.995))
    for name, corner, offset in zip(names, corners, (-0.05, -0.05, 0.03), strict=True):
        ax.text(corner[0], corner[1] + offset, format_label(name), ha="center")
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax
