"""Kernels for correlated Gaussian columns.

`values` has shape (n_columns, n_rows). For each flat component, a tile of rows is centered on the component's mean,
with each missing value replaced by its conditional mean. The completed row has the same Mahalanobis distance as its
observed part, so the density and the statistics are computed as for complete rows. Centering first avoids
cancellation in a component that is narrow and far from the origin.

`missing_cells` (n_missing, 2) lists the row and the column of each missing value, and those of row i begin at
`missing_offsets[i]`. `shifts` (n_flat_components, n_missing) holds their conditional means minus the component's mean.
"""

import math

from gapmix.jit.decorators import noalloc_kernel, noalloc_subkernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, sqrt, store_strided, store_vector, sum_lanes
from gapmix.utils.typing import BoolArray, FloatArray, IntArray


@noalloc_kernel
def add_log_density(
    values: FloatArray,
    first_row: int,
    missing_offsets: IntArray,
    missing_cells: IntArray,
    shifts: FloatArray,
    tile: FloatArray,
    means: FloatArray,
    whiteners: FloatArray,
    conditional_log_sds: FloatArray,
    buffer: FloatArray,
) -> None:
    """Add each completed row's log-density, without its constant, to `buffer`.

    `conditional_log_sds` is added too, unless it is empty. `tile` is scratch space whose last row is zero.
    """
    n_columns, n_rows = len(values), buffer.shape[1]
    components_per_matrix = len(means) // len(whiteners)
    for tile_start in range(0, n_rows, tile.shape[1]):
        tile_end = tile_start + tile.shape[1] if tile_start + tile.shape[1] < n_rows else n_rows
        for component in range(len(means)):
            for j in range(n_columns):
                mean = means[component, j]
                for row in range(tile_start, tile_end, WIDTH):
                    store_vector(tile, (j, row - tile_start), load_vector(values, (j, first_row + row)) - mean)
            if len(missing_cells):
                for cell in range(missing_offsets[tile_start], missing_offsets[tile_end]):
                    tile[missing_cells[cell, 1], missing_cells[cell, 0] - tile_start] = shifts[component, cell]
            whitener = whiteners[component // components_per_matrix]
            for row in range(tile_start, tile_end, WIDTH):
                tile_row = row - tile_start
                distance = broadcast_scalar(0.0)
                for i in range(0, n_columns - 3, 4):  # Whiten four coordinates at a time.
                    z0 = z1 = z2 = z3 = broadcast_scalar(0.0)
                    for j in range(i + 1):
                        deviation = load_vector(tile, (j, tile_row))
                        z0 += deviation * whitener[i, j]
                        z1 += deviation * whitener[i + 1, j]
                        z2 += deviation * whitener[i + 2, j]
                        z3 += deviation * whitener[i + 3, j]
                    x1 = load_vector(tile, (i + 1, tile_row))
                    x2 = load_vector(tile, (i + 2, tile_row))
                    x3 = load_vector(tile, (i + 3, tile_row))
                    z1 += x1 * whitener[i + 1, i + 1]
                    z2 = z2 + x1 * whitener[i + 2, i + 1] + x2 * whitener[i + 2, i + 2]
                    z3 = z3 + x1 * whitener[i + 3, i + 1] + x2 * whitener[i + 3, i + 2] + x3 * whitener[i + 3, i + 3]
                    distance += (z0 * z0 + z1 * z1) + (z2 * z2 + z3 * z3)
                for i in range(n_columns - n_columns % 4, n_columns):
                    z0 = broadcast_scalar(0.0)
                    for j in range(i + 1):
                        z0 += load_vector(tile, (j, tile_row)) * whitener[i, j]
                    distance += z0 * z0
                store_vector(buffer, (component, row), load_vector(buffer, (component, row)) - distance * 0.5)
    for component in range(len(means)):
        log_determinant = 0.0
        for j in range(n_columns):
            log_determinant += math.log(whiteners[component // components_per_matrix, j, j])
        for row in range(0, n_rows, WIDTH):
            if len(conditional_log_sds):
                terms = load_vector(conditional_log_sds, (component, row)) + log_determinant
            else:
                terms = broadcast_scalar(log_determinant)
            store_vector(buffer, (component, row), load_vector(buffer, (component, row)) + terms)


@noalloc_kernel
def sum_products(
    values: FloatArray,
    first_row: int,
    missing_offsets: IntArray,
    missing_cells: IntArray,
    shifts: FloatArray,
    tile: FloatArray,
    means: FloatArray,
    responsibilities: FloatArray,
    products: FloatArray,
) -> None:
    """Add the weighted cross products of the completed, centered columns to the lower triangle of `products`.

    A column of ones is appended to the data, so row `n_columns` receives the weighted sums and the total weight.
    `products` has shape (n_flat_components, n, n), where n is even.
    """
    n_columns, n_rows = len(values), responsibilities.shape[1]
    for tile_start in range(0, n_rows, tile.shape[1]):
        tile_end = tile_start + tile.shape[1] if tile_start + tile.shape[1] < n_rows else n_rows
        for component in range(len(means)):
            for row in range(tile_start, tile_end, WIDTH):
                store_vector(tile, (n_columns, row - tile_start), sqrt(load_vector(responsibilities, (component, row))))
            for j in range(n_columns):
                mean = means[component, j]
                for row in range(tile_start, tile_end, WIDTH):
                    deviation = load_vector(values, (j, first_row + row)) - mean
                    weighted_deviation = deviation * load_vector(tile, (n_columns, row - tile_start))
                    store_vector(tile, (j, row - tile_start), weighted_deviation)
            if len(missing_cells):
                for cell in range(missing_offsets[tile_start], missing_offsets[tile_end]):
                    tile_row = missing_cells[cell, 0] - tile_start
                    tile[missing_cells[cell, 1], tile_row] = shifts[component, cell] * tile[n_columns, tile_row]
            if n_columns % 2 == 0:  # A 2-by-2 block would pair the column of ones with a column of zeros.
                for j in range(0, n_columns + 1, 2):
                    sum00 = sum01 = broadcast_scalar(0.0)
                    for tile_row in range(0, tile_end - tile_start, WIDTH):
                        sqrt_weight = load_vector(tile, (n_columns, tile_row))
                        sum00 += sqrt_weight * load_vector(tile, (j, tile_row))
                        sum01 += sqrt_weight * load_vector(tile, (j + 1, tile_row))
                    products[component, n_columns, j] += sum_lanes(sum00)
                    products[component, n_columns, j + 1] += sum_lanes(sum01)
            for i in range(0, n_columns, 2):
                for j in range(0, i + 1, 2):
                    sum00 = sum01 = sum10 = sum11 = broadcast_scalar(0.0)
                    for tile_row in range(0, tile_end - tile_start, WIDTH):
                        x0, x1 = load_vector(tile, (i, tile_row)), load_vector(tile, (i + 1, tile_row))
                        y0, y1 = load_vector(tile, (j, tile_row)), load_vector(tile, (j + 1, tile_row))
                        sum00 += x0 * y0
                        sum01 += x0 * y1
                        sum10 += x1 * y0
                        sum11 += x1 * y1
                    products[component, i, j] += sum_lanes(sum00)
                    products[component, i, j + 1] += sum_lanes(sum01)
                    products[component, i + 1, j] += sum_lanes(sum10)
                    products[component, i + 1, j + 1] += sum_lanes(sum11)


@noalloc_subkernel
def _try_cholesky(matrix: FloatArray, floors: FloatArray, floor_multiple: float, factor: FloatArray) -> bool:
    """Write the Cholesky factor of ``matrix - floor_multiple * diag(floors)``, reading the lower triangle.

    Return False if that matrix is not positive definite.
    """
    for i in range(len(matrix)):
        for j in range(i + 1):
            residual = matrix[i, j]
            for k in range(j):
                residual -= factor[i, k] * factor[j, k]
            if j < i:
                factor[i, j] = residual / factor[j, j]
            elif residual - floor_multiple * floors[i] > 0:
                factor[i, i] = math.sqrt(residual - floor_multiple * floors[i])
            else:
                return False
    return True


@noalloc_kernel
def factorize_covariances(
    covariances: FloatArray, floors: FloatArray, factors: FloatArray, whiteners: FloatArray, below_floor: BoolArray
) -> bool:
    """Write the Cholesky `factors` and their inverses `whiteners`, which must both be zeroed.

    `below_floor` flags the covariances that do not exceed ``diag(floors)``. Return True if there is any.
    """
    n_columns = floors.shape[1]
    is_any_below = False
    for matrix in range(len(covariances)):
        factor, inverse = factors[matrix], whiteners[matrix]
        is_below = False
        for floor_multiple in range(1, -1, -1):  # Test against the floors, then factorize the covariance itself.
            is_below |= not _try_cholesky(covariances[matrix], floors[matrix], float(floor_multiple), factor)
        below_floor[matrix] = is_below
        is_any_below |= is_below
        if is_below:
            continue
        for i in range(n_columns):
            inverse[i, i] = 1.0 / factor[i, i]
            for k in range(i):
                multiplier = factor[i, k] * inverse[i, i]
                for j in range(k + 1):
                    inverse[i, j] -= multiplier * inverse[k, j]
    return is_any_below


@noalloc_kernel
def update_parameters(
    products: FloatArray, prior_scatter: FloatArray, prior_rows: FloatArray, means: FloatArray, covariances: FloatArray
) -> None:
    """Update `means` (n_flat_components, n_columns) in place, and write `covariances`, which must be zeroed.

    If there are fewer covariances than components, consecutive components are pooled into one covariance.
    """
    n_columns, components_per_matrix = means.shape[1], len(means) // len(covariances)
    for matrix in range(len(covariances)):
        total_weight = prior_rows[0]
        for component in range(matrix * components_per_matrix, (matrix + 1) * components_per_matrix):
            weight = products[component, n_columns, n_columns]
            total_weight += weight
            for i in range(n_columns):
                shift = products[component, n_columns, i] / weight if weight > 1e-200 else 0.0
                means[component, i] += shift
                for j in range(i + 1):
                    covariances[matrix, i, j] += products[component, i, j] - shift * products[component, n_columns, j]
        for i in range(n_columns):
            for j in range(i + 1):
                if total_weight > 1e-200:
                    covariance = (covariances[matrix, i, j] + prior_scatter[i, j]) / total_weight
                else:
                    covariance = 1.0 if i == j else 0.0
                covariances[matrix, i, j] = covariances[matrix, j, i] = covariance


@noalloc_kernel
def write_log_priors(
    whiteners: FloatArray, prior_scatter: FloatArray, is_diagonal: bool, prior_rows: FloatArray, out: FloatArray
) -> None:
    """Write each covariance's log prior density, up to a constant. `is_diagonal` refers to `prior_scatter`."""
    for matrix in range(len(whiteners)):
        log_determinant = trace = 0.0
        for i in range(len(prior_scatter)):
            log_determinant += math.log(whiteners[matrix, i, i])
            for j in range(i + 1):
                for k in range(j if is_diagonal else 0, j + 1 if is_diagonal else i + 1):
                    trace += whiteners[matrix, i, j] * prior_scatter[j, k] * whiteners[matrix, i, k]
        out[matrix] = prior_rows[0] * log_determinant - 0.5 * trace


@noalloc_kernel
def multiply_by_transpose(matrices: FloatArray, out: FloatArray) -> None:
    """Write ``matrices @ matrices.mT`` to `out`."""
    for matrix in range(len(matrices)):
        for i in range(matrices.shape[1]):
            for j in range(i + 1):
                product = 0.0
                for k in range(matrices.shape[2]):
                    product += matrices[matrix, i, k] * matrices[matrix, j, k]
                out[matrix, i, j] = out[matrix, j, i] = product


@noalloc_kernel
def transform_noise(
    noise: FloatArray, transposed_factors: FloatArray, matrix_indices: IntArray, out: FloatArray
) -> None:
    """Multiply row i of `noise` by the Cholesky factor `matrix_indices[i]`, and write it to column i of `out`.

    `transposed_factors` has shape (n_matrices, n_columns, n_padded_columns).
    """
    for row in range(len(noise)):
        matrix = matrix_indices[row]
        for first_column in range(0, len(out), WIDTH):
            values = broadcast_scalar(0.0)
            for j in range(min(first_column + WIDTH, noise.shape[1])):
                values += load_vector(transposed_factors, (matrix, j, first_column)) * noise[row, j]
            store_strided(out, (first_column, row), values)
