"""Record a sequence of kernel calls, so that a compiled loop can replay it without returning to Python.

Recordable code does all its arithmetic through `call_kernel` and the array functions of this module. Outside
`record_calls` they execute immediately. Inside it they only append to the call graph, so any value that is computed in
another way becomes a constant of the graph.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from gapmix.jit import replay_kernels
from gapmix.jit.simd import CALL_WORDS
from gapmix.utils.arrays import UNWEIGHTED
from gapmix.utils.typing import Array, FloatArray, IntArray

# Replay depends on Numba's private array layout and calling convention. Add a version once tests/jit passes on it.
_TESTED_NUMBA_VERSIONS = frozenset({(0, 68)})
_ELEMENTWISE_NDIM = 3
_ZERO = np.zeros(1)

type _KernelArgument = Array | int

_active_graph: ContextVar[CallGraph | None] = ContextVar("active_graph", default=None)
_kernel_addresses: dict[tuple[Dispatcher, Hashable], int] = {}


def is_replay_supported() -> bool:
    """Return True if replay has been tested with the installed Numba version. Otherwise callers must not record."""
    return numba.version_info.short in _TESTED_NUMBA_VERSIONS


class CallGraph:
    """Recorded kernel calls, encoded for `simd.replay_calls`, and references that keep their arrays alive."""

    def __init__(self) -> None:
        self._encoded_calls: list[list[int]] = []
        self._referenced_arguments: list[tuple[_KernelArgument, ...]] = []

    def add_call(self, kernel: Dispatcher, arguments: tuple[_KernelArgument, ...]) -> None:
        """Record a call of `kernel`, whose arguments must be arrays or integers."""
        words: list[int] = []
        argument_types: list[object] = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                words += _encode_array(argument, argument.shape, argument.strides)
                flags = argument.flags
                argument_types.append((argument.dtype, argument.ndim, flags.c_contiguous, flags.writeable))
            else:
                words.append(argument.__index__())
                argument_types.append(type(argument))
        self._referenced_arguments.append(arguments)
        self._encoded_calls.append([_resolve_kernel_address(kernel, tuple(argument_types), arguments), *words])

    def add_elementwise(self, operation: int, first: FloatArray, second: FloatArray, out: FloatArray) -> None:
        """Record an operation on arrays that broadcast to `out`, which must be contiguous or have up to three axes."""
        is_contiguous = first.flags.c_contiguous and second.flags.c_contiguous and out.flags.c_contiguous
        if is_contiguous and first.shape == out.shape and second.shape in (out.shape, (1,)):
            first, second, out = first.reshape(-1), second.reshape(-1), out.reshape(-1)
        if out.ndim > _ELEMENTWISE_NDIM:
            raise ValueError(f"A recorded operation supports up to {_ELEMENTWISE_NDIM} axes; got shape {out.shape}.")
        shape = (1,) * (_ELEMENTWISE_NDIM - out.ndim) + out.shape
        words = [operation]
        for array in (first, second, out):
            # A stride of 0 broadcasts an axis.
            strides = [stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]
            words += _encode_array(array, shape, (0,) * (_ELEMENTWISE_NDIM - array.ndim) + tuple(strides))
        self._referenced_arguments.append((first, second, out))
        example = replay_kernels.STRIDED_EXAMPLE
        address = _resolve_kernel_address(replay_kernels.apply_elementwise, (), (0, example, example, example))
        self._encoded_calls.append([address, *words])

    def to_call_table(self) -> IntArray:
        """Return the calls as an array of shape (n_calls, CALL_WORDS), which is valid while this graph exists."""
        table = np.zeros((len(self._encoded_calls), CALL_WORDS), dtype=np.int64)
        for row, words in zip(table, self._encoded_calls, strict=True):
            row[: len(words)] = words
        return table


def _resolve_kernel_address(kernel: Dispatcher, type_key: Hashable, arguments: tuple[_KernelArgument, ...]) -> int:
    """Return the address of the machine code of `kernel` for the types of `arguments`, cached under `type_key`."""
    key = (kernel, type_key)
    if key not in _kernel_addresses:
        signature = tuple(map(kernel.typeof_pyval, arguments))
        kernel.compile(signature)
        overload = kernel.overloads[signature]
        _kernel_addresses[key] = overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name)
    return _kernel_addresses[key]


def _encode_array(array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """Return the fields of Numba's array struct, with null pointers for the memory info and the parent object."""
    return [0, 0, array.size, array.itemsize, array.ctypes.data, *shape, *strides]


@contextmanager
def record_calls() -> Iterator[CallGraph]:
    """Record the kernel calls in the block instead of executing them."""
    graph = CallGraph()
    with _active_graph.set(graph):
        yield graph


def is_recording() -> bool:
    """Return True inside `record_calls`."""
    return _active_graph.get() is not None


def call_kernel(kernel: Callable[..., object], *arguments: _KernelArgument) -> bool:
    """Execute or record a kernel call. Return True if the kernel did, which requests the Python fallback."""
    graph = _active_graph.get()
    if graph is None:
        return bool(kernel(*arguments))
    graph.add_call(kernel, arguments)
    return False


def _make_recordable_ufunc(ufunc: np.ufunc, operation: int) -> Callable[..., FloatArray]:
    def apply_ufunc(*arrays: FloatArray, out: FloatArray | None = None) -> FloatArray:
        graph = _active_graph.get()
        if graph is None:
            return ufunc(*arrays, out=out)
        if out is None:
            out = np.empty(np.broadcast(*arrays).shape)
        graph.add_elementwise(operation, arrays[0], arrays[-1], out)
        return out

    return apply_ufunc


add = _make_recordable_ufunc(np.add, replay_kernels.ADD)
multiply = _make_recordable_ufunc(np.multiply, replay_kernels.MULTIPLY)
maximum = _make_recordable_ufunc(np.maximum, replay_kernels.MAXIMUM)
sqrt = _make_recordable_ufunc(np.sqrt, replay_kernels.SQRT)
log = _make_recordable_ufunc(np.log, replay_kernels.LOG)


def copy_into(source: FloatArray, out: FloatArray) -> FloatArray:
    """Broadcast `source` into `out`, and return `out`."""
    graph = _active_graph.get()
    if graph is None:
        out[...] = source
    else:
        graph.add_elementwise(replay_kernels.COPY, source, source, out)
    return out


def fill_rows(values: FloatArray, out: FloatArray) -> None:
    """Set every element of ``out[i]`` to ``values[i]``. `out` must be a contiguous matrix."""
    if is_recording():
        call_kernel(replay_kernels.fill_rows, values, out)
    else:
        out[...] = values[:, None]


def fill_zeros(array: FloatArray) -> FloatArray:
    """Set a contiguous array to 0, and return it."""
    fill_rows(_ZERO, array.reshape(1, array.size, copy=False))
    return array


def allocate_zeros(shape: tuple[int, ...]) -> FloatArray:
    """Return an array of zeros, which is reset on every replay."""
    return fill_zeros(np.empty(shape)) if is_recording() else np.zeros(shape)


def sum_rows(matrix: FloatArray, weights: FloatArray = UNWEIGHTED) -> FloatArray:
    """Return the sum of each row of a contiguous `matrix`, with the columns weighted by `weights`."""
    out = np.empty(len(matrix))
    call_kernel(replay_kernels.sum_rows, matrix, weights, out)
    return out
