"""Kernels that condition correlated Gaussian columns on each row's observed cells.

The conditional precision of a row's missing values is their block of the precision matrix. Each row therefore solves
a system with one equation for each missing value, for eight components at once, and consecutive rows with the same
missingness pattern reuse the inverse. `precisions` has shape (n_columns, n_columns, n_padded_components), and `means`
(n_columns, n_padded_components). `missing_cells` and `missing_offsets` are as in `full_kernels`.
"""

from gapmix.jit.decorators import kernel, subkernel
from gapmix.jit.simd import WIDTH, Vector, broadcast_scalar, load_strided, load_vector, log, store_strided, store_vector
from gapmix.utils.typing import FloatArray, IntArray


@kernel
def find_missing_cells(values: FloatArray, first_row: int, missing_offsets: IntArray, missing_cells: IntArray) -> int:
    """Fill `missing_offsets` and `missing_cells` for a chunk, and return the maximum number missing in one row."""
    count = max_per_row = 0
    for row in range(len(missing_offsets) - 1):
        missing_offsets[row] = count
        for column in range(len(values)):
            # Branch-free: the entry is overwritten unless the value is NaN.
            missing_cells[count, 0], missing_cells[count, 1] = row, column
            value = values[column, first_row + row]
            count += value != value
        max_per_row = count - missing_offsets[row] if count - missing_offsets[row] > max_per_row else max_per_row
    missing_offsets[len(missing_offsets) - 1] = count
    return max_per_row


@subkernel
def _find_run_end(missing_offsets: IntArray, missing_cells: IntArray, run_start: int) -> int:
    """Return the first row after `run_start` that has a different missingness pattern."""
    n_missing = missing_offsets[run_start + 1] - missing_offsets[run_start]
    for row in range(run_start + 1, len(missing_offsets) - 1):
        if missing_offsets[row + 1] - missing_offsets[row] != n_missing:
            return row
        for i in range(n_missing):
            if missing_cells[missing_offsets[row] + i, 1] != missing_cells[missing_offsets[run_start] + i, 1]:
                return row
    return len(missing_offsets) - 1


@subkernel
def _invert_precision_block(
    precisions: FloatArray, component: int, missing_cells: IntArray, offset: int, n_missing: int, inverse: FloatArray
) -> Vector:
    """Write the conditional covariance of one row's missing values to `inverse`, and return its log-determinant.

    The inverse is built by bordering, one row and column at a time.
    """
    log_determinant, variance_product = broadcast_scalar(0.0), broadcast_scalar(1.0)
    for border in range(n_missing):
        column = missing_cells[offset + border, 1]
        pivot = load_vector(precisions, (column, column, component))
        for i in range(border):
            solution = broadcast_scalar(0.0)
            for j in range(border):
                solution += load_vector(inverse, (i, j, 0)) * load_vector(
                    precisions, (column, missing_cells[offset + j, 1], component)
                )
            store_vector(inverse, (border, i, 0), solution)
            pivot -= solution * load_vector(precisions, (column, missing_cells[offset + i, 1], component))
        variance = 1.0 / pivot
        for i in range(border):
            scaled_solution = load_vector(inverse, (border, i, 0)) * variance
            for j in range(border):
                updated = load_vector(inverse, (i, j, 0)) + scaled_solution * load_vector(inverse, (border, j, 0))
                store_vector(inverse, (i, j, 0), updated)
            store_vector(inverse, (i, border, 0), 0.0 - scaled_solution)
        for i in range(border):
            store_vector(inverse, (border, i, 0), load_vector(inverse, (i, border, 0)))
        store_vector(inverse, (border, border, 0), variance)
        variance_product *= variance
        if border % 8 == 7 or border == n_missing - 1:  # A product of eight variances cannot underflow.
            log_determinant, variance_product = log_determinant + log(variance_product), broadcast_scalar(1.0)
    return log_determinant


@kernel
def write_conditional_moments(
    values: FloatArray,
    first_row: int,
    missing_offsets: IntArray,
    missing_cells: IntArray,
    means: FloatArray,
    precisions: FloatArray,
    inverse: FloatArray,
    scratch: FloatArray,
    shifts: FloatArray,
    variances: FloatArray,
    log_sds: FloatArray,
) -> None:
    """Write each missing value's conditional mean, minus the component's mean, to `shifts`.

    `variances`, unless it is empty, receives the conditional variances. `log_sds` (n_padded_components, n_rows), which
    must be zeroed, receives half the log-determinant of each row's conditional covariance. `inverse` (max_per_row,
    max_per_row, 8) and `scratch` (2 * n_columns, 8) are scratch space.
    """
    n_columns = len(values)
    run_start = 0
    while run_start < len(missing_offsets) - 1:
        run_end = _find_run_end(missing_offsets, missing_cells, run_start)
        n_missing = missing_offsets[run_start + 1] - missing_offsets[run_start]
        if not n_missing:
            run_start = run_end
            continue
        for component in range(0, len(shifts), WIDTH):
            offset = missing_offsets[run_start]
            log_sd = _invert_precision_block(precisions, component, missing_cells, offset, n_missing, inverse) * 0.5
            for row in range(run_start, run_end):
                offset = missing_offsets[row]
                # `scratch` holds the row's deviations, followed by the right-hand side of the system.
                for j in range(n_columns):
                    store_vector(scratch, (j, 0), values[j, first_row + row] - load_vector(means, (j, component)))
                for i in range(n_missing):
                    store_vector(scratch, (missing_cells[offset + i, 1], 0), broadcast_scalar(0.0))
                for i in range(n_missing):
                    column, right_side = missing_cells[offset + i, 1], broadcast_scalar(0.0)
                    for j in range(n_columns):
                        right_side -= load_vector(precisions, (column, j, component)) * load_vector(scratch, (j, 0))
                    store_vector(scratch, (n_columns + i, 0), right_side)
                for i in range(n_missing):
                    shift = broadcast_scalar(0.0)
                    for j in range(n_missing):
                        shift += load_vector(inverse, (i, j, 0)) * load_vector(scratch, (n_columns + j, 0))
                    store_strided(shifts, (component, offset + i), shift)
                    if len(variances):
                        store_strided(variances, (component, offset + i), load_vector(inverse, (i, i, 0)))
                store_strided(log_sds, (component, row), log_sd)
        run_start = run_end


@kernel
def sum_covariances(
    missing_offsets: IntArray,
    missing_cells: IntArray,
    precisions: FloatArray,
    inverse: FloatArray,
    responsibilities: FloatArray,
    sums: FloatArray,
) -> None:
    """Add the weighted conditional covariances of the missing values to the lower triangle of `sums`.

    `sums` has the layout of `precisions`.
    """
    run_start = 0
    while run_start < len(missing_offsets) - 1:
        offset = missing_offsets[run_start]
        run_end = _find_run_end(missing_offsets, missing_cells, run_start)
        n_missing = missing_offsets[run_start + 1] - offset
        if not n_missing:
            run_start = run_end
            continue
        for component in range(0, len(responsibilities), WIDTH):
            _invert_precision_block(precisions, component, missing_cells, offset, n_missing, inverse)
            weight = broadcast_scalar(0.0)
            for row in range(run_start, run_end):
                weight += load_strided(responsibilities, (component, row))
            for i in range(n_missing):
                for j in range(i + 1):
                    index = (missing_cells[offset + i, 1], missing_cells[offset + j, 1], component)
                    store_vector(sums, index, load_vector(sums, index) + weight * load_vector(inverse, (i, j, 0)))
        run_start = run_end
