"""Kernels for products with a CSR matrix.

Row i has the entries ``values[indptr[i]:indptr[i + 1]]`` in the matching columns of `indices`. If `values` is empty,
all entries are 1, as in a one-hot matrix. The last axis of dense operands is padded to a multiple of the SIMD width.
"""

from gapmix.jit.decorators import noalloc_kernel
from gapmix.jit.simd import WIDTH, load_vector, store_vector
from gapmix.utils.typing import FloatArray, IntArray


@noalloc_kernel
def add_product(
    indptr: IntArray, indices: IntArray, values: FloatArray, rows: IntArray, weights: FloatArray, out: FloatArray
) -> None:
    """Add ``matrix[rows] @ weights`` to `out`."""
    unrolled_width = out.shape[1] // (2 * WIDTH) * 2 * WIDTH
    for i in range(len(rows)):
        start, stop = indptr[rows[i]], indptr[rows[i] + 1]
        for output in range(0, unrolled_width, 2 * WIDTH):
            first_sum, second_sum = load_vector(out, (i, output)), load_vector(out, (i, output + WIDTH))
            for entry in range(start, stop):
                value = values[entry] if len(values) else 1.0
                first_sum += load_vector(weights, (indices[entry], output)) * value
                second_sum += load_vector(weights, (indices[entry], output + WIDTH)) * value
            store_vector(out, (i, output), first_sum)
            store_vector(out, (i, output + WIDTH), second_sum)
        if unrolled_width < out.shape[1]:
            tail_sum = load_vector(out, (i, unrolled_width))
            for entry in range(start, stop):
                tail_sum += load_vector(weights, (indices[entry], unrolled_width)) * (
                    values[entry] if len(values) else 1.0
                )
            store_vector(out, (i, unrolled_width), tail_sum)


@noalloc_kernel
def add_transposed_product(
    indptr: IntArray, indices: IntArray, values: FloatArray, rows: IntArray, residuals: FloatArray, out: FloatArray
) -> None:
    """Add ``matrix[rows].T @ residuals`` to `out`."""
    unrolled_width = out.shape[1] // (2 * WIDTH) * 2 * WIDTH
    for i in range(len(rows)):
        start, stop = indptr[rows[i]], indptr[rows[i] + 1]
        for output in range(0, unrolled_width, 2 * WIDTH):
            first_residuals, second_residuals = (
                load_vector(residuals, (i, output)),
                load_vector(residuals, (i, output + WIDTH)),
            )
            for entry in range(start, stop):
                column, value = indices[entry], values[entry] if len(values) else 1.0
                store_vector(out, (column, output), load_vector(out, (column, output)) + first_residuals * value)
                store_vector(
                    out, (column, output + WIDTH), load_vector(out, (column, output + WIDTH)) + second_residuals * value
                )
        if unrolled_width < out.shape[1]:
            tail_residuals = load_vector(residuals, (i, unrolled_width))
            for entry in range(start, stop):
                index = (indices[entry], unrolled_width)
                store_vector(
                    out, index, load_vector(out, index) + tail_residuals * (values[entry] if len(values) else 1.0)
                )
