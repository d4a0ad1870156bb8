"""Kernels that replace NumPy operations in a recorded call graph."""

import math

import numpy as np

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import FloatArray

COPY, ADD, MULTIPLY, MAXIMUM, SQRT, LOG = range(6)
STRIDED_EXAMPLE = np.empty((2, 2, 4))[:, :, ::2]  # has the Numba type of the arguments of `apply_elementwise`


@noalloc_kernel
def apply_elementwise(operation: int, first: FloatArray, second: FloatArray, out: FloatArray) -> None:
    """Apply `operation` to three-dimensional arrays with any strides. Unary operations ignore `second`."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            if operation == COPY:
                for k in range(out.shape[2]):
                    out[i, j, k] = first[i, j, k]
                continue
            for k in range(out.shape[2]):
                x, y = first[i, j, k], second[i, j, k]
                if operation == ADD:
                    out[i, j, k] = x + y
                elif operation == MULTIPLY:
                    out[i, j, k] = x * y
                elif operation == MAXIMUM:
                    out[i, j, k] = y if y > x else x
                else:
                    out[i, j, k] = math.sqrt(x) if operation == SQRT else math.log(x)


@noalloc_kernel
def fill_rows(values: FloatArray, out: FloatArray) -> None:
    """Set every element of ``out[i]`` to ``values[i]``."""
    for i in range(len(out)):
        value = values[i]
        for j in range(out.shape[1]):
            out[i, j] = value


@noalloc_kernel
def sum_rows(matrix: FloatArray, weights: FloatArray, out: FloatArray) -> None:
    """Write the sum of each row of `matrix` to `out`, weighted by column unless `weights` is empty."""
    for i in range(matrix.shape[0]):
        total = 0.0
        for j in range(matrix.shape[1]):
            total += matrix[i, j] * weights[j] if weights.size else matrix[i, j]
        out[i] = total
