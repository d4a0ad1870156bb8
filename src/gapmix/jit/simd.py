"""A vector of eight float64 values, for kernels that keep running sums in registers.

LLVM maps it to whatever the processor has: one AVX-512 register, two AVX2 or four NEON.
Vectors add, subtract, multiply and divide, with each other and with numbers. Loads and
stores do not check bounds, so arrays are padded to whole vectors.

This is the only module whose compiled code other kernel modules may call (see `kernel`).
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model

WIDTH = 8
CALL_WORDS = 128
type Vector = Any

type _Decorator = Callable[[Callable[..., Any]], Any]
_intrinsic: _Decorator = intrinsic
_inlined: _Decorator = register_jitable(forceinline=True)

_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)
_BITS = ir.VectorType(ir.IntType(64), WIDTH)
_LANE = ir.IntType(32)
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Vector")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_DOUBLES(ir.Undefined), number, _LANE(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_LANE, WIDTH)([0] * WIDTH))


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    return _spread(builder, context.cast(builder, value, numba_type, types.float64))


def _elementwise(build: Callable[..., Any], result: Any = _VECTOR) -> Any:
    """Make an intrinsic of one to four vectors or numbers from a function that emits its code."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return build(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    by_count: dict[int, Callable[..., Any]] = {
        1: lambda _, a: (result(a), generate),
        2: lambda _, a, b: (result(a, b), generate),
        4: lambda _, a, b, c, d: (result(a, b, c, d), generate),
    }
    return intrinsic(by_count[build.__code__.co_argcount - 1])


def _call(builder: Any, name: str, vector: Any) -> Any:
    signature = ir.FunctionType(_DOUBLES, [_DOUBLES])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{WIDTH}f64"), [vector])


def _total(builder: Any, vector: Any) -> Any:
    for half in (4, 2, 1):
        swapped = ir.VectorType(_LANE, WIDTH)([lane ^ half for lane in range(WIDTH)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, swapped))
    return builder.extract_element(vector, _LANE(0))


def _bits(value: int) -> Any:
    return _BITS([value] * WIDTH)


def _shifted_up(builder: Any, vector: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(vector, _BITS), _bits(_MANTISSA_BITS)), _DOUBLES)


def _shifted_down(builder: Any, vector: Any) -> Any:
    exponent = builder.lshr(builder.bitcast(vector, _BITS), _bits(_MANTISSA_BITS))
    return builder.bitcast(builder.or_(exponent, _bits((_EXPONENT_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS)), _DOUBLES)


def _where_shared(builder: Any, x: Any, y: Any, a: Any, b: Any) -> Any:
    shared = builder.and_(builder.bitcast(x, _BITS), builder.bitcast(y, _BITS))
    return builder.select(builder.icmp_unsigned("!=", shared, _bits(0)), a, b)


broadcast_scalar = _elementwise(lambda _, number: number)
sum_lanes = _elementwise(_total, types.float64)
sqrt = _elementwise(lambda builder, x: _call(builder, "sqrt", x))
maximum = _elementwise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
# where_less(x, y, a, b) is a where x < y, and b elsewhere.
where_less = _elementwise(lambda builder, x, y, a, b: builder.select(builder.fcmp_ordered("<", x, y), a, b))
# where_shared(x, y, a, b) is a where x and y have a bit in common, and b elsewhere.
where_bits_overlap = _elementwise(_where_shared)
# observed(x, a) is a where x is a number, and 0 where x is a hole.
where_observed = _elementwise(
    lambda builder, x, a: builder.select(builder.fcmp_ordered("ord", x, x), a, _DOUBLES(None))
)
# These two take n + _WHOLE to 2**n, and x to floor(log2(x)) + _WHOLE.
_two_to = _elementwise(_shifted_up)
_exponent = _elementwise(_shifted_down)


def _define_operator(instruction: str, *operators: Any) -> None:
    # Emitting the instruction in place spares compiling a function for each pair of types.
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = (_as_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True))
        # With a flag of their own these are never reordered, which `exp` and `log` rely on.
        return getattr(builder, instruction)(*vectors, flags=("contract",))

    pairs = [(_VECTOR, _VECTOR), (_VECTOR, types.float64), (types.float64, _VECTOR)]
    for symbol in operators:
        infer_global(symbol)(type("Vectors", (ConcreteTemplate,), {"cases": [_VECTOR(*pair) for pair in pairs]}))
        for pair in pairs:
            lower_builtin(symbol, *pair)(generate)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, down: int = 0) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    pairs = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    index[0] = builder.add(index[0], index[0].type(down))
    return cgutils.get_item_pointer(context, builder, array_type, array, index, wraparound=False)


def _holds_vectors(array: Any) -> bool:
    return bool(array.dtype == types.float64 and array.layout == "C")


@_intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Read eight neighbours along the last axis, starting at the tuple `index`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _DOUBLES.as_pointer()), align=8, typ=_DOUBLES)

    return (_VECTOR(array, index), generate) if _holds_vectors(array) else None


@_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write eight neighbours along the last axis, starting at the tuple `index`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _DOUBLES.as_pointer()), align=8)

    return (types.none(array, index, _VECTOR), generate) if _holds_vectors(array) else None


@_intrinsic
def load_strided(_: Any, array: Any, index: Any) -> Any:
    """Read eight neighbours along the first axis, starting at the tuple `index`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _DOUBLES(ir.Undefined)
        for lane in range(WIDTH):
            number = builder.load(_address(context, builder, signature, arguments, lane))
            vector = builder.insert_element(vector, number, _LANE(lane))
        return vector

    return (_VECTOR(array, index), generate) if _holds_vectors(array) else None


@_intrinsic
def gather_rows(_: Any, array: Any, rows: Any, column: Any) -> Any:
    """Read one column of a matrix, in the tuple of eight `rows`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        matrix = context.make_array(array)(context, builder, arguments[0])
        vector = _DOUBLES(ir.Undefined)
        for lane, row in enumerate(cgutils.unpack_tuple(builder, arguments[1])):
            address = cgutils.get_item_pointer(context, builder, array, matrix, [row, arguments[2]], wraparound=False)
            vector = builder.insert_element(vector, builder.load(address), _LANE(lane))
        return vector

    return (_VECTOR(array, types.UniTuple(types.intp, WIDTH), types.intp), generate) if _holds_vectors(array) else None


@_intrinsic
def store_strided(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write eight neighbours along the first axis, starting at the tuple `index`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for lane in range(WIDTH):
            number = builder.extract_element(arguments[2], _LANE(lane))
            builder.store(number, _address(context, builder, signature, arguments, lane))

    return (types.none(array, index, _VECTOR), generate) if _holds_vectors(array) else None


@_intrinsic
def add_pair(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add two numbers to two neighbours along the last axis, starting at the tuple `index`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(ir.DoubleType(), 2)
        address = builder.bitcast(_address(context, builder, signature, arguments), kind.as_pointer())
        pair = builder.insert_element(kind(ir.Undefined), arguments[2], _LANE(0))
        pair = builder.insert_element(pair, arguments[3], _LANE(1))
        builder.store(builder.fadd(builder.load(address, align=8, typ=kind), pair), address, align=8)

    return (types.none(array, index, types.float64, types.float64), generate) if _holds_vectors(array) else None


@_intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Ask for the entry at the tuple `index` to be brought into cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, _LANE, _LANE, _LANE])
        for_reading_soon = [_LANE(0), _LANE(3), _LANE(1)]
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *for_reading_soon]
        )

    return types.none(array, index), generate


@_intrinsic
def count_less_than(_: Any, array: Any, size: Any, bound: Any) -> Any:
    """Count the first `size` uint32 entries below `bound`. Up to seven more are read, and must be larger."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = ir.VectorType(_LANE, WIDTH)
        start = context.make_array(array)(context, builder, arguments[0]).data
        limit = builder.insert_element(words(ir.Undefined), arguments[2], _LANE(0))
        limit = builder.shuffle_vector(limit, limit, words([0] * WIDTH))
        count = cgutils.alloca_once_value(builder, ir.IntType(8)(0))
        step = arguments[1].type
        with cgutils.for_range_slice(builder, step(0), arguments[1], step(WIDTH)) as (index, _):
            block = builder.load(builder.bitcast(builder.gep(start, [index]), words.as_pointer()), align=4, typ=words)
            below = builder.bitcast(builder.icmp_signed("<", block, limit), ir.IntType(WIDTH))
            builder.store(builder.add(builder.load(count), builder.ctpop(below)), count)
        return builder.load(count)

    return types.uint8(array, types.intp, types.uint32), generate


@_intrinsic
def select_branchless(_: Any, condition: Any, a: Any, b: Any) -> Any:
    """Return the number a if the condition holds, and otherwise b, by masks: a compiler might branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.sext(arguments[0], ir.IntType(64))
        word = ir.IntType(64)
        first, second = (builder.bitcast(number, word) for number in arguments[1:])
        return builder.bitcast(builder.xor(second, builder.and_(mask, builder.xor(first, second))), ir.DoubleType())

    return types.float64(types.boolean, types.float64, types.float64), generate


@_intrinsic
def replay_calls(_: Any, calls: Any) -> Any:
    """Make the calls of a `Tape`, in order, until one returns True. Say whether one did.

    A row holds a kernel's address and then its arguments. All are whole words, and callers clear their own stack, so
    a kernel that takes fewer than are passed ignores the rest.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        array = context.make_array(calls)(context, builder, arguments[0])
        result, exception = (cgutils.alloca_once(builder, word) for _ in range(2))
        builder.store(word(0), result)
        kind = ir.FunctionType(_LANE, [result.type, exception.type, *[word] * (CALL_WORDS - 1)])
        with cgutils.for_range_slice(builder, word(0), array.nitems, word(CALL_WORDS)) as (start, _):
            row = builder.gep(array.data, [start])
            address, *words = (builder.load(builder.gep(row, [word(index)])) for index in range(CALL_WORDS))
            with builder.if_then(builder.icmp_unsigned("==", builder.load(result), word(0))):
                builder.call(builder.inttoptr(address, kind.as_pointer()), [result, exception, *words])
        return builder.icmp_unsigned("!=", builder.load(result), word(0))

    return types.boolean(calls), generate


# Smaller results are returned as 0: their products would be subnormal, which is slow.
_EXP_CUTOFF = -300.0
_LN2 = math.log(2.0)
_SQRT2 = math.sqrt(2.0)
# Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
_WHOLE = 2.0**_MANTISSA_BITS + _EXPONENT_BIAS
_EXP_SERIES = tuple(1.0 / math.factorial(power) for power in range(12))
_COS_SERIES = tuple((-1) ** power / math.factorial(2 * power) for power in range(12))
_SIN_SERIES = tuple((-1) ** power / math.factorial(2 * power + 1) for power in range(12))
_LOG_SERIES = tuple(2.0 / (2 * power + 1) for power in range(12))


@_inlined
def _polynomial(c: tuple[float, ...], x: Vector) -> Vector:
    """Evaluate twelve coefficients in pairs, so that few steps wait for the one before."""
    x2 = x * x
    x4 = x2 * x2
    low = (x * c[1] + c[0]) + x2 * (x * c[3] + c[2])
    middle = (x * c[5] + c[4]) + x2 * (x * c[7] + c[6])
    high = (x * c[9] + c[8]) + x2 * (x * c[11] + c[10])
    return low + x4 * (middle + x4 * high)


@_inlined
def exp(x: Vector) -> Vector:
    """Return e**x for x up to 700, to 2e-14 relative error, and 0 below -300."""
    twos = x * (1.0 / _LN2) + _WHOLE
    rest = x - (twos - _WHOLE) * _LN2
    return where_less(x, _EXP_CUTOFF, 0.0, _polynomial(_EXP_SERIES, rest) * _two_to(twos))


@_inlined
def compute_cos_sin(x: Vector) -> tuple[Vector, Vector]:
    """Return the cosine and the sine of angles from -pi to pi, to 2e-12."""
    return _polynomial(_COS_SERIES, x * x), _polynomial(_SIN_SERIES, x * x) * x


@_inlined
def log(x: Vector) -> Vector:
    """Return the natural logarithm of positive, normal numbers."""
    twos = _exponent(x * _SQRT2)
    power = _two_to(twos)
    ratio = (x - power) / (x + power)
    return _polynomial(_LOG_SERIES, ratio * ratio) * ratio + (twos - _WHOLE) * _LN2
