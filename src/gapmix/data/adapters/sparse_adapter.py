"""The adapter for SciPy sparse matrices. A cell that is not stored is 0, not missing."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import csc_array, csr_array, sparray

from gapmix.data.adapters.base import ColumnStorage, ContentType, TableAdapter
from gapmix.data.adapters.numpy_adapter import NumpyAdapter
from gapmix.data.column import Column
from gapmix.data.factor import Cells, Factor
from gapmix.utils.errors import InputError
from gapmix.utils.memory import check_memory
from gapmix.utils.typing import Array, IntArray


class SparseAdapter(TableAdapter):
    """Wraps a sparse matrix. Multinomial columns stay sparse, and others are densified one at a time."""

    container = "numpy"
    is_sparse = True

    def __init__(self, matrix: sparray) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind == "c":
            raise InputError(
                f"A sparse X must have two dimensions and real numbers; got shape {matrix.shape} of {matrix.dtype}."
            )
        super().__init__(range(matrix.shape[1]), matrix.shape[0])
        self.original = matrix
        csr = csr_array(matrix)
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        self.csr = csr_array((csr.data.astype(np.float64, copy=False), csr.indices, csr.indptr), shape=csr.shape)

    @cached_property
    def _csc(self) -> csc_array:
        check_memory(self.n_rows * len(self.names), "Densifying this sparse table", "Use fewer columns.")
        return self.csr.tocsc()

    def get_content_type(self, column_index: int) -> ContentType:
        return "numbers"

    def get_storage(self, column_index: int) -> ColumnStorage:
        return self.original.dtype.str, ()

    def get_stored_numbers(self, column_index: int) -> Array:
        csc = self._csc
        cells = np.zeros(self.n_rows)
        entries = slice(csc.indptr[column_index], csc.indptr[column_index + 1])
        cells[csc.indices[entries]] = csc.data[entries]
        return cells

    def to_csr(self, column_indices: Sequence[int]) -> csr_array:
        return self.csr if len(column_indices) == len(self.names) else self.csr[:, column_indices]

    def _factorize_column(self, column_index: int) -> Factor:
        return Factor.from_array(self.get_stored_numbers(column_index))

    def replace_cells(self, updates: Mapping[int, tuple[IntArray, Cells]]) -> sparray:
        result = self.csr.tocsc()
        for column_index, (rows, cells) in updates.items():
            entries = slice(result.indptr[column_index], result.indptr[column_index + 1])
            entry_indices = entries.start + result.indices[entries].searchsorted(rows)
            result.data[entry_indices] = cells.to_objects() if isinstance(cells, Factor) else cells
        return type(self.original)(result.astype(self.original.dtype))

    @classmethod
    def build_table(cls, columns: Sequence[Column], cells: Sequence[Cells | None], n_rows: int) -> Array:
        return NumpyAdapter.build_table(columns, cells, n_rows)
