"""Dictionary-encoded columns, and the built-in values by which levels are matched."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from gapmix.data import cell_kernels
from gapmix.utils.arrays import UNWEIGHTED
from gapmix.utils.typing import Array, FloatArray
from gapmix.utils.validation import make_unknown_name_error

Level = str | int | float | bool

# With few values and many rows, one vectorized comparison per value is faster than the counting kernel.
_MAX_VALUES_FOR_COMPARISON = 8
_MIN_ROWS_FOR_COMPARISON = 10_000


@dataclass(frozen=True)
class Factor:
    """A dictionary-encoded column. Code 0 is missing, and code ``c`` is ``values[c - 1]``. Values may be unused."""

    codes: Array
    values: Sequence[Any]

    @classmethod
    def from_indices(cls, indices: Array, values: Sequence[object]) -> Factor:
        """Build a factor from `indices` into `values`, where -1 means missing."""
        return cls(np.add(indices, 1, dtype=get_code_dtype(len(values)), casting="unsafe"), values)

    @classmethod
    def from_array(cls, cells: Array) -> Factor:
        """Build a factor from a one-dimensional array of any dtype."""
        if cells.dtype.kind in "OSU":
            return cls.from_objects(cells.tolist())
        values = np.unique(cells)
        values = values[np.equal(values, values)]  # drops NaN and NaT in any dtype
        indices = np.searchsorted(values, cells)
        indices[indices == len(values)] = -1
        return cls.from_indices(indices, widen_float32(values).tolist())

    @classmethod
    def from_objects(cls, cells: Sequence[object]) -> Factor:
        """Build a factor from Python objects, with the values in order of first appearance."""
        try:
            distinct_cells = dict.fromkeys(cells)
        except TypeError:  # unhashable cells, such as lists and dicts, are compared by their text
            levels = [None if is_missing(cell) else as_level(cell) for cell in cells]
            factor = cls.from_objects(levels)
            cell_by_level = dict(zip(levels, cells, strict=True))
            return cls(factor.codes, [cell_by_level[level] for level in factor.values])
        values = [value for value in distinct_cells if not is_missing(value)]
        code_by_value = dict.fromkeys(distinct_cells, 0) | {value: code for code, value in enumerate(values, start=1)}
        return cls(np.fromiter(map(code_by_value.__getitem__, cells), get_code_dtype(len(values)), len(cells)), values)

    def count_values(self, weights: FloatArray = UNWEIGHTED) -> FloatArray:
        """Return the total row weight of each of `values`."""
        n_values = len(self.values)
        if n_values <= _MAX_VALUES_FOR_COMPARISON and len(self.codes) > _MIN_ROWS_FOR_COMPARISON and not len(weights):
            return np.array([np.count_nonzero(self.codes == index + 1) for index in range(n_values)], dtype=float)
        counts = np.zeros((cell_kernels.N_COUNT_ACCUMULATORS, n_values + 1))
        cell_kernels.count_codes(self.codes, weights, counts)
        return counts.sum(axis=0)[1:]

    def to_objects(self) -> Array:
        """Return the cells as an object array, with None for missing values."""
        return np.fromiter([None, *self.values], dtype=object, count=len(self.values) + 1)[self.codes]


type Cells = FloatArray | Factor  # the values of one column: numbers or levels


def widen_float32(numbers: Array) -> Array:
    """Convert float32 `numbers` to float64 through their shortest decimal text, so that 0.1 stays 0.1."""
    return numbers.astype(str).astype(np.float64) if numbers.dtype == np.float32 else numbers


def get_code_dtype(n_levels: int) -> type:
    """Return the dtype for the codes 0 to `n_levels`. Only two are used, since kernels compile once per dtype."""
    return np.uint8 if n_levels < 256 else np.uint32


def is_missing(cell: object) -> bool:
    """Return True if `cell` is None, NaN, NaT or ``pd.NA``."""
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return True
    # Self-inequality is the one NaN test that all of these types support.
    return isinstance(cell, float | np.generic | Decimal) and bool(cell != cell)


def as_level(value: object) -> Level:
    """Return the built-in str, int, float or bool by which `value` is matched and saved."""
    if type(value) is str or type(value) is int or type(value) is bool:
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | Decimal):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[arg-type]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def find_level_index(levels: Sequence[object], level: object, description: str = "class") -> int:
    """Return the index of `level` in `levels`, matching by value and then by case-insensitive text.

    `description` names the kind of level in the `InputError` that is raised if there is no match.
    """
    for normalize in (as_level, lambda value: str(value).casefold()):
        normalized_levels = list(map(normalize, levels))
        if normalize(level) in normalized_levels:
            return normalized_levels.index(normalize(level))
    raise make_unknown_name_error(description, level, list(map(as_level, levels)))


def get_level_sort_key(level: Level) -> tuple[bool, Level]:
    """Return a key that sorts numbers before strings."""
    return isinstance(level, str), level


def count_levels(factor: Factor, weights: FloatArray = UNWEIGHTED) -> dict[Level, float]:
    """Return the total weight of each level that occurs in `factor`, sorted by `get_level_sort_key`."""
    level_weights: dict[Level, float] = {}
    for value, weight in zip(factor.values, factor.count_values(weights).tolist(), strict=True):
        if weight > 0:
            level = as_level(value)
            level_weights[level] = level_weights.get(level, 0.0) + weight
    return {level: level_weights[level] for level in sorted(level_weights, key=get_level_sort_key)}
