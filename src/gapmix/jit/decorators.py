"""The decorators that compile every kernel."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import numba

from gapmix.jit import simd
from gapmix.jit.cache import KernelCache

# Full fastmath would remove the NaN tests that detect missing values.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}

# Numba validates a cached kernel against the kernel's own file only. This checksum is part of the cache's file name,
# which extends the validation to the two files that every kernel depends on.
_SHARED_CODE_CHECKSUM = zlib.crc32(Path(simd.__file__).read_bytes() + Path(__file__).read_bytes())


def kernel[Function: Callable[..., object]](function: Function, **options: bool) -> Function:
    """Compile `function` on first use, without the GIL, and cache it on disk if possible.

    A kernel returns only scalars and writes arrays to output arguments. Numba runs Python code to box a returned array,
    and a pending KeyboardInterrupt then becomes a SystemError.
    """
    function.__qualname__ += f"_{_SHARED_CODE_CHECKSUM:08x}"
    dispatcher = numba.njit(function, **_OPTIONS, **options)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def subkernel[Function: Callable[..., object]](function: Function, **options: bool | str) -> Function:
    """Compile a function that is called only by kernels of its own module."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS, **options))


def noalloc_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a `kernel` that allocates no arrays, without reference counting."""
    return kernel(function, _nrt=False)


def noalloc_subkernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile and inline a `subkernel` that allocates no arrays. Reference counting would dominate its run time."""
    return subkernel(function, _nrt=False, forceinline=True)
