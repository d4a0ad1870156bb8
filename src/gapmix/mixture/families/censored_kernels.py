"""Kernel for censored Gaussian columns."""

import math

from gapmix.jit.decorators import kernel
from gapmix.utils.typing import Array, FloatArray


@kernel
def split_censored_cells(
    values: FloatArray, first_row: int, bounds: FloatArray, uncensored: FloatArray, censoring_codes: Array
) -> None:
    """Separate the cells of `values` (n_columns, n_rows) by whether they lie strictly within `bounds` (n_columns, 2).

    `uncensored` receives those cells, and NaN elsewhere. `censoring_codes` receives 1 at the lower bound, 2 at the
    upper bound, and 0 elsewhere.
    """
    for column in range(len(values)):
        lower, upper = bounds[column, 0], bounds[column, 1]
        cells = values[column, first_row : first_row + uncensored.shape[1]]
        column_uncensored, column_codes = uncensored[column], censoring_codes[column]
        # Both loops are branch-free, so that they vectorize.
        for row in range(len(cells)):
            value = cells[row]
            column_uncensored[row] = value if (value > lower) & (value < upper) else math.nan
        for row in range(len(cells)):
            column_codes[row] = (cells[row] <= lower) + 2 * (cells[row] >= upper)
