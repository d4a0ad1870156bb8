"""Pad and align arrays for SIMD loads and stores."""

import math

import numpy as np

from gapmix.jit.simd import WIDTH
from gapmix.utils.typing import FloatArray

_MIN_ALIGNED_SIZE = 256  # for a smaller array, reading the address costs more than alignment saves


def pad_to_vector_width(size: int) -> int:
    """Round `size` up to a multiple of the SIMD vector width."""
    return -(-size // WIDTH) * WIDTH


def allocate_aligned(*shape: int) -> FloatArray:
    """Allocate an uninitialized float64 array that starts on a cache line boundary."""
    size = math.prod(shape)
    buffer = np.empty(size + WIDTH)
    if size < _MIN_ALIGNED_SIZE:
        return buffer[:size].reshape(shape)
    offset = -buffer.ctypes.data // buffer.itemsize % WIDTH
    return buffer[offset : offset + size].reshape(shape)
