"""Extend row-wise estimator methods to Dask collections, Polars LazyFrames and large arrays."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any, cast

import numpy as np
lazy import dask.array as da
lazy import dask.dataframe as dd
lazy import polars as pl
lazy from dask import delayed

from gapmix.data.partitioning.partition import is_dask, is_lazy, split_dask_collection
from gapmix.estimators.base import TableEstimator
from gapmix.parallel.threads import limit_threads, make_slices, map_in_threads
from gapmix.utils.errors import InputError
from gapmix.utils.typing import Array, Frame

_CELLS_PER_BLOCK = 1 << 18
_MIN_BLOCK_ROWS = 1024
_MIN_BLOCKS = 4


def _apply_to_partition(partition: Frame, model: TableEstimator, method_name: str, empty_result: object) -> object:
    return getattr(model, method_name)(partition) if len(partition) else empty_result


def _map_dask_collection(model: TableEstimator, method_name: str, X: Any) -> object:
    """Return a Dask collection that applies the method to each partition of the Dask array or frame `X`."""
    partitions = split_dask_collection(X)
    first_rows = (delayed(lambda table: table[:1])(partition).compute() for partition in partitions)
    example = getattr(model, method_name)(next((row for row in first_rows if len(row)), np.empty((0, 1))))
    if isinstance(example, list):
        raise InputError(f"{method_name} does not support a lazy X for a model with several targets. Use predict.")
    delayed_model = delayed(model, traverse=False)
    empty_result = delayed(example[:0], traverse=False)
    results = [
        delayed(_apply_to_partition)(partition, delayed_model, method_name, empty_result) for partition in partitions
    ]
    if hasattr(example, "iloc"):  # a pandas frame; pandas is an optional dependency
        divisions = X.divisions if getattr(X, "known_divisions", False) else None
        return dd.from_delayed(results, meta=example[:0], divisions=divisions, verify_meta=False)
    row_counts = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(partitions)
    return da.concatenate(
        [
            da.from_delayed(result, (row_count, *example.shape[1:]), example.dtype)
            for result, row_count in zip(results, row_counts, strict=True)
        ]
    )


def _map_lazy_frame(model: TableEstimator, method_name: str, X: pl.LazyFrame) -> pl.LazyFrame:
    """Return a LazyFrame that applies the method to each batch of `X`."""

    def apply_to_batch(batch: pl.DataFrame) -> pl.DataFrame:
        result = getattr(model, method_name)(batch)
        if isinstance(result, pl.DataFrame):
            return result
        if result.ndim == 1:
            columns = {method_name: result}
        else:
            columns = {f"{method_name}_{index}": column for index, column in enumerate(result.T)}
        return pl.DataFrame(
            {name: column.tolist() if column.dtype == object else column for name, column in columns.items()}
        )

    empty_result = apply_to_batch(X.head(1).collect()).clear()
    return X.map_batches(
        lambda batch: apply_to_batch(batch) if len(batch) else empty_result,
        schema=empty_result.schema,
        streamable=True,
        predicate_pushdown=False,
        projection_pushdown=False,
    )


def _split_row_blocks(model: TableEstimator, X: object) -> list[slice]:
    """Split a large numeric array into row blocks that fit in the CPU cache. Return [] for any other input."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind not in "fiu":
        return []
    if X.size <= _MIN_BLOCKS * _CELLS_PER_BLOCK:
        return []
    model._check_fitted()
    # The warning about unknown levels must be issued once per table, not once per block.
    if not model._encodes_in_blocks or any(column.is_categorical for column in model.schema_.columns):
        return []
    return make_slices(len(X), max(_MIN_BLOCK_ROWS, _CELLS_PER_BLOCK // X.shape[1]))


def _map_row_blocks(method: Callable[..., Array], model: TableEstimator, X: Array, blocks: list[slice]) -> Array:
    example = method(model, X[:1])
    if isinstance(example, list):  # a model with several targets returns one array per target
        return method(model, X)
    serial_model = copy(model)
    serial_model.n_jobs = 1
    result = np.empty((len(X), *example.shape[1:]), example.dtype)
    with limit_threads(model.n_jobs):
        map_in_threads(lambda rows: np.copyto(result[rows], method(serial_model, X[rows])), blocks)
    return result


def support_lazy_input[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a row-wise method, so that it returns a lazy collection for a lazy `X`."""

    @wraps(method)
    def dispatch_input(self: TableEstimator, X: Any, *args: object, **kwargs: object) -> object:
        if not args and not kwargs:
            blocks = _split_row_blocks(self, X)
            if len(blocks) > 1:
                return _map_row_blocks(method, self, X, blocks)
        if not is_lazy(X):
            return method(self, X, *args, **kwargs)
        if any(value is not None for value in (*args, *kwargs.values())):
            raise InputError(f"If X is a lazy table, it must be the only argument of {method.__name__}.")
        self._check_fitted()
        # The collection runs the partitions on its own threads. The copy isolates them from a later refit.
        model = copy(self).set_params(n_jobs=1)
        if is_dask(X):
            return _map_dask_collection(model, method.__name__, X)
        return _map_lazy_frame(model, method.__name__, X)

    return cast(Method, dispatch_input)
