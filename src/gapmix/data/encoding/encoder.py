"""Encode a table under a schema as an `EncodedTable`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from gapmix.data import cell_kernels
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.codecs.base import ColumnCodec, NumericCodec
from gapmix.data.codecs.continuous import AffineCodec
from gapmix.data.codecs.counts import CountCodec, MultinomialCodec
from gapmix.data.codecs.levels import CategoricalCodec
from gapmix.data.column import Column
from gapmix.data.column_types import MISSING
from gapmix.data.encoding.blocks import Block, CodeBlock, MultinomialBlock
from gapmix.data.encoding.encoded_table import EncodedTable, pad_weights
from gapmix.data.encoding.terms import build_covariate_terms
from gapmix.data.factor import Factor, Level, as_level, get_code_dtype
from gapmix.data.numeric_profile import make_non_finite_error
from gapmix.data.schema.dependencies import get_block_group
from gapmix.data.schema.schema import Schema
from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.parallel.threads import make_slices, sum_in_threads
from gapmix.utils.arrays import UNWEIGHTED, expand_weights
from gapmix.utils.errors import InputError, suppress_warnings, warn_user
from gapmix.utils.text import format_count, format_list
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

type _BlockEncoder = Callable[[TableAdapter, Schema, list[int], FloatArray], Block]

_CELLS_PER_TASK = 1 << 19
_MIN_ROWS_PER_TASK = 1024
_MIN_ROWS_FOR_IDENTITY_CHECK = 10_000  # above this, it is faster to test whether the codes can be copied untranslated
_MAX_COLUMNS_SHOWN = 5
_RANGE_RELATIVE_TOLERANCE = 1e-6  # exceeds the rounding error of float32
_NO_GROUPS = np.empty(0, dtype=np.intp)


def encode_table(
    adapter: TableAdapter, schema: Schema, weights: FloatArray = UNWEIGHTED, groups: IntArray = _NO_GROUPS
) -> EncodedTable:
    """Encode a table under `schema`. An unknown level is encoded as missing, with a warning.

    `groups`, of shape (n_padded,), holds the rows' observed groups if no column of the schema does.
    """
    adapter = schema.apply_parsers(adapter)
    if schema.dependencies.group_specific and schema.dependencies.group is not None:
        with suppress_warnings():  # encoding the covariates warns about the same levels
            groups = encode_levels(adapter, schema, [schema.dependencies.group], weights).values[0].astype(np.intp) - 1
    blocks = {}
    for name, indices in schema.blocks.items():
        encoder = _encode_missingness if name == MISSING else _get_block_encoder(schema.columns[indices[0]].coding)
        block = encoder(adapter, schema, indices, weights)
        group = get_block_group(name)
        blocks[name] = block if group is None else block.mask_other_rows(groups == group)
    table = EncodedTable(blocks, pad_weights(expand_weights(weights, adapter.n_rows)), adapter.n_rows, labels=groups)
    if all(block.n_incomplete == len(block.column_indices) for block in blocks.values()):
        table.weights[:] *= np.logical_or.reduce([block.find_observed_rows() for block in blocks.values()])
    if schema.covariate_indices:
        table = replace(table, covariates=encode_covariates(adapter, schema, schema.covariate_indices, weights))
        table.weights[:] *= table.covariates[0]
    return table


def encode_covariates(
    adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray = UNWEIGHTED
) -> FloatArray:
    """Return `EncodedTable.covariates` for the columns at `column_indices`."""
    cells = read_covariate_cells(adapter, schema, column_indices, weights)
    return build_covariate_matrix(cells, schema.get_columns(column_indices))


def read_covariate_cells(
    adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray = UNWEIGHTED
) -> FloatArray:
    """Return raw numbers and level codes as an array of shape (n_padded, n_columns), with NaN for missing values."""
    cells = np.zeros((pad_to_vector_width(adapter.n_rows), len(column_indices)))
    level_indices = [index for index in column_indices if schema.columns[index].levels]
    codes = dict(zip(level_indices, encode_levels(adapter, schema, level_indices, weights).values, strict=True))
    for out_column, index in enumerate(column_indices):
        if index in codes:
            cells[:, out_column] = np.where(codes[index] > 0, codes[index], np.nan)
        else:
            cells[:, out_column] = _read_unscaled_block(adapter, [index]).values[0]
    return cells


def build_covariate_matrix(cells: FloatArray, columns: list[Column]) -> FloatArray:
    """Return `EncodedTable.covariates` for `cells` from `read_covariate_cells`."""
    terms = np.vstack([np.ones(len(cells)), build_covariate_terms(columns).build_matrix(cells).T])
    is_complete = ~np.isnan(cells).any(axis=1)
    return np.ascontiguousarray(terms * is_complete)


def encode_levels(
    adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray = UNWEIGHTED
) -> CodeBlock:
    """Encode columns that have levels, and warn about unknown or out-of-range values in rows of positive weight."""
    n_rows = adapter.n_rows
    max_levels = max((len(column.levels) for column in schema.get_columns(column_indices)), default=0)
    codes: Array = np.empty((len(column_indices), pad_to_vector_width(n_rows)), dtype=get_code_dtype(max_levels))
    codes[:, n_rows:] = 1
    enumerated_indices = [index for index in column_indices if schema.columns[index].coding.is_enumerated]
    factors = adapter.factorize_small_integers(enumerated_indices)
    unknown_levels: dict[int, list[Level]] = {}
    out_of_range_values: dict[int, FloatArray] = {}

    def encode_column(out_row: int) -> bool:
        """Write ``codes[out_row]``, and return True if the column has a missing value."""
        index = column_indices[out_row]
        column = schema.columns[index]
        if column.is_categorical:
            factor = adapter.get_factor(index)
            code_by_level = column.coding.code_by_level
            lookup = np.array([0, *(code_by_level.get(as_level(value), 0) for value in factor.values)], codes.dtype)
            if not lookup[1:].all():
                unknown_levels[index] = _find_unknown_levels(column, factor, lookup, weights)
        elif index in factors and isinstance(factors[index].values, range):
            factor = factors[index]
            lookup = column.coding.encode_values(np.array([np.nan, *factor.values])).astype(codes.dtype)
            if _has_out_of_range_integers(factor, column.coding):
                values = adapter.read_numbers([index])
                out_of_range_values[index] = _find_out_of_range_values(values[0], column.coding, weights)
        else:
            values = adapter.read_numbers([index])
            has_missing = _standardize_block(adapter, [index], values, np.zeros(1), np.ones(1)).has_missing
            codes[out_row, :n_rows] = column.coding.encode_values(values[0])
            if column.coding.is_enumerated:
                out_of_range_values[index] = _find_out_of_range_values(values[0], column.coding, weights)
            return has_missing
        if n_rows > _MIN_ROWS_FOR_IDENTITY_CHECK and (lookup == np.arange(len(lookup))).all():
            codes[out_row, :n_rows] = factor.codes
            return not factor.codes.min()
        return cell_kernels.translate_codes(factor.codes, lookup, codes[out_row])

    missing_flags = adapter.map_columns(encode_column, range(len(column_indices)))
    _warn_unknown_levels(schema, unknown_levels)
    _warn_out_of_range_values(schema, out_of_range_values)
    return CodeBlock(column_indices, codes, sum(missing_flags))


def _find_unknown_levels(column: Column, factor: Factor, lookup: Array, weights: FloatArray) -> list[Level]:
    indices = np.flatnonzero((lookup[1:] == 0) & (factor.count_values(weights) > 0))
    levels = [as_level(factor.values[index]) for index in indices.tolist()]
    if np.inf in levels or -np.inf in levels:
        raise make_non_finite_error(column.name)
    return levels


def _warn_unknown_levels(schema: Schema, unknown_levels: Mapping[int, list[Level]]) -> None:
    entries = [
        f"{schema.names[index]!r}: {format_list(levels, 3)}"
        for index, levels in sorted(unknown_levels.items())
        if levels
    ]
    if entries:
        warn_user(f"Levels not seen in fitting are treated as missing values ({_format_column_entries(entries)}).")


def _has_out_of_range_integers(factor: Factor, codec: NumericCodec) -> bool:
    """Return True if `factor`, from `factorize_small_integers`, has a value outside the range of `codec`."""
    if len(factor.values) - 1 > codec.maximum:
        return True
    # The subtraction converts codes to values. The missing code 0 wraps around to 255, which is never too small.
    return codec.minimum > 0 and int((factor.codes - np.uint8(1)).min()) < min(codec.minimum, 255)


def _find_out_of_range_values(values: FloatArray, codec: NumericCodec, weights: FloatArray) -> FloatArray:
    """Return the `values` outside the range of `codec`, in rows of positive weight."""
    low = codec.minimum - _RANGE_RELATIVE_TOLERANCE * abs(codec.minimum)
    high = codec.maximum + _RANGE_RELATIVE_TOLERANCE * abs(codec.maximum)
    is_outside = (values < low) | (values > high)
    return values[is_outside & (weights > 0) if len(weights) else is_outside]


def _warn_out_of_range_values(schema: Schema, out_of_range_values: Mapping[int, FloatArray]) -> None:
    entries = []
    for index, values in sorted(out_of_range_values.items()):
        if len(values):
            codec = schema.columns[index].coding
            entries.append(
                f"{schema.names[index]!r}: {format_count(len(values), 'value')} outside "
                f"{codec.minimum:g} to {codec.maximum:g}, such as {values[0]:g}"
            )
    if entries:
        warn_user(
            "Discrete values outside the fitted range are treated as the nearest fitted value "
            f"({_format_column_entries(entries)}). Recode them, or convert them to missing values."
        )


def _format_column_entries(entries: list[str]) -> str:
    """Join the first `_MAX_COLUMNS_SHOWN` of `entries`, followed by the number of omitted columns."""
    text = "; ".join(entries[:_MAX_COLUMNS_SHOWN])
    n_omitted = len(entries) - _MAX_COLUMNS_SHOWN
    return f"{text}; and {n_omitted} more columns" if n_omitted > 0 else text


def _read_padded_numbers(adapter: TableAdapter, column_indices: list[int]) -> FloatArray:
    values = allocate_aligned(len(column_indices), pad_to_vector_width(adapter.n_rows))
    values[:, adapter.n_rows :] = 0.0
    return adapter.read_numbers(column_indices, out=values)


def _standardize_block(
    adapter: TableAdapter, column_indices: list[int], values: FloatArray, centers: FloatArray, scales: FloatArray
) -> Block:
    """Standardize `values` in place and wrap them in a block. Raise `InputError` if a column contains infinity."""

    def standardize_rows(rows: slice) -> BoolArray:
        flags = np.empty((2, len(values)), dtype=np.bool_)
        cell_kernels.standardize_columns(values, centers, scales, rows.start, rows.stop, flags)
        return flags

    tasks = make_slices(adapter.n_rows, max(_MIN_ROWS_PER_TASK, _CELLS_PER_TASK // len(values)))
    has_missing, is_too_large = sum_in_threads(standardize_rows, tasks).tolist()
    if any(is_too_large):
        raise make_non_finite_error(adapter.names[column_indices[is_too_large.index(True)]])
    return Block(column_indices, values, sum(has_missing))


def _read_unscaled_block(adapter: TableAdapter, column_indices: list[int]) -> Block:
    values = _read_padded_numbers(adapter, column_indices)
    return _standardize_block(adapter, column_indices, values, np.zeros(len(values)), np.ones(len(values)))


def _encode_continuous_columns(
    adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray
) -> Block:
    codecs = [column.coding for column in schema.get_columns(column_indices)]
    values = _read_padded_numbers(adapter, column_indices)

    def transform_column(row: int) -> None:
        values[row, : adapter.n_rows] = codecs[row].encode_values(values[row, : adapter.n_rows])

    adapter.map_columns(transform_column, [row for row, codec in enumerate(codecs) if codec.is_nonlinear])
    centers, scales = np.array([[codec.center for codec in codecs], [codec.scale for codec in codecs]])
    return _standardize_block(adapter, column_indices, values, centers, scales)


def _encode_counts(adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray) -> Block:
    block = _read_unscaled_block(adapter, column_indices)
    for index, values in zip(column_indices, block.values, strict=True):
        is_invalid = (values < 0) | (values > np.floor(values))
        if is_invalid.any():
            raise InputError(
                f"Column {adapter.names[index]!r} holds counts, which must be non-negative integers; "
                f"got {values[is_invalid][0]:g}."
            )
    return block


def _encode_multinomial(adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray) -> Block:
    counts = adapter.get_count_matrix(column_indices)
    n_padded = pad_to_vector_width(adapter.n_rows)
    indptr = np.append(counts.indptr, np.full(n_padded - adapter.n_rows, counts.nnz, counts.indptr.dtype))
    padded_counts = type(counts)((counts.data, counts.indices, indptr), shape=(n_padded, len(column_indices)))
    return MultinomialBlock(column_indices, padded_counts, len(column_indices))


def _encode_missingness(adapter: TableAdapter, schema: Schema, column_indices: list[int], weights: FloatArray) -> Block:
    """Encode an observed cell as code 1 and a missing cell as code 2."""
    codes = np.ones((len(column_indices), pad_to_vector_width(adapter.n_rows)), dtype=np.uint8)
    for index, column_codes in zip(column_indices, codes, strict=True):
        column_codes[: adapter.n_rows] += adapter.get_missing_mask(index)
    return CodeBlock(column_indices, codes, 0)


_BLOCK_ENCODERS: dict[type, _BlockEncoder] = {
    CategoricalCodec: encode_levels,
    AffineCodec: _encode_continuous_columns,
    CountCodec: _encode_counts,
    MultinomialCodec: _encode_multinomial,
}


def _get_block_encoder(codec: ColumnCodec) -> _BlockEncoder:
    """Return the encoder that is registered for the nearest base class of `codec`."""
    return next(_BLOCK_ENCODERS[cls] for cls in type(codec).__mro__ if cls in _BLOCK_ENCODERS)
