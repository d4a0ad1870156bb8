"""Build regression design matrices from standardized numbers, level indicators and missing indicators."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gapmix.data import cell_kernels
from gapmix.data.column import Column
from gapmix.utils.arrays import concatenate_arrays, make_read_only_view
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import FloatArray, IntArray

NUMERIC_TERM = 0
MISSING_INDICATOR_TERM = -1


@stored("terms", "columns codes scales", centres="centers", fills="fill_values")
class DesignTerms(NamedTuple):
    """The terms of a design matrix, each of which is ``(value - center) / scale``.

    The input is a matrix of numbers and level codes, with NaN for missing values.

    Attributes
    ----------
    columns : ndarray of shape (n_terms,)
        The input column that each term reads.
    codes : ndarray of shape (n_terms,)
        What the value is: the number itself for `NUMERIC_TERM`, an indicator of NaN for `MISSING_INDICATOR_TERM`, and
        otherwise an indicator of this level code.
    centers, scales : ndarray of shape (n_terms,)
    fill_values : ndarray of shape (n_terms,)
        The value that a numeric term uses in place of NaN.
    """

    columns: IntArray
    codes: IntArray
    centers: FloatArray
    scales: FloatArray
    fill_values: FloatArray

    def validate_state(self) -> None:
        dtypes = [array.dtype.name for array in self]
        require_invariant(dtypes == ["int64"] * 2 + ["float64"] * 3, "its design terms have the wrong dtypes")
        require_invariant({array.shape for array in self} == {(self.codes.size,)}, "its design terms differ in length")

    @classmethod
    def from_arrays(
        cls,
        columns: ArrayLike,
        codes: ArrayLike = NUMERIC_TERM,
        centers: ArrayLike = 0.0,
        scales: ArrayLike = 1.0,
        fill_values: ArrayLike = 0.0,
    ) -> Self:
        """Build terms from scalars or arrays, which are flattened and broadcast against each other."""
        arrays = np.broadcast_arrays(*map(np.ravel, (columns, codes, centers, scales, fill_values)))
        integer_fields = (array.astype(np.int64) for array in arrays[:2])
        float_fields = (array.astype(np.float64) for array in arrays[2:])
        return cls._make([*integer_fields, *float_fields])

    @classmethod
    def concatenate_terms(cls, term_sets: Iterable[Self]) -> Self:
        """Concatenate `term_sets`, which may be empty."""
        return concatenate_arrays([cls.from_arrays([]), *term_sets])

    @property
    def n_terms(self) -> int:
        """The number of terms."""
        return len(self.codes)

    def build_matrix(self, cells: FloatArray, out: FloatArray | None = None) -> FloatArray:
        """Return the design matrix, of shape (n_rows, n_terms), for `cells` of shape (n_rows, n_columns)."""
        out = np.empty((len(cells), self.n_terms)) if out is None else out
        cells = make_read_only_view(np.ascontiguousarray(cells, dtype=np.float64))
        cell_kernels.write_terms(cells, self.columns, self.codes, self.centers, self.scales, self.fill_values, out)
        return out

    def unscale_coefficients(self, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Convert `coefficients`, of shape (..., n_terms), to unstandardized ones and the change in the intercept."""
        raw_coefficients = coefficients / self.scales
        return raw_coefficients, -(raw_coefficients @ self.centers)


def build_covariate_terms(columns: Sequence[Column]) -> DesignTerms:
    """Return a standardized term for each numeric column, and indicators of all but the first level of the others."""
    return DesignTerms.concatenate_terms(
        DesignTerms.from_arrays(index, np.add(column.level_order[1:], 1))
        if column.levels
        else DesignTerms.from_arrays(index, NUMERIC_TERM, column.coding.center, column.coding.scale)
        for index, column in enumerate(columns)
    )


def compute_max_abs_terms(columns: Sequence[Column]) -> FloatArray:
    """Return the largest absolute training value of the intercept and of each term of `build_covariate_terms`."""
    terms = build_covariate_terms(columns)
    bounds = [(0, 0) if column.levels else (column.coding.minimum, column.coding.maximum) for column in columns]
    return np.append(1.0, np.where(terms.codes, 1.0, np.abs(terms.build_matrix(np.array(bounds).T)).max(axis=0)))


def get_term_names(terms: DesignTerms, columns: Sequence[Column]) -> list[tuple[str, str | None]]:
    """Return (column name, level) for the intercept and each of `terms`. The level of a numeric term is None."""
    names: list[tuple[str, str | None]] = [("(intercept)", None)]
    for index, code in zip(terms.columns.tolist(), terms.codes.tolist(), strict=True):
        column = columns[index]
        names.append((str(column.name), str(column.levels[code - 1]) if code else None))
    return names


def compute_term_means(columns: Sequence[Column]) -> FloatArray:
    """Return the training mean of each term of `build_covariate_terms`."""
    terms = build_covariate_terms(columns)
    pairs = zip(terms.columns, terms.codes, strict=True)
    return np.array([columns[index].coding.frequencies[code - 1] if code else 0.0 for index, code in pairs])
