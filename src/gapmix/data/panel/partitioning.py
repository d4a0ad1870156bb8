"""Partition and sample a lazy long table without splitting any subject."""

from functools import partial
from typing import Any

lazy import pandas as pd
lazy import polars as pl

from gapmix.data.partitioning import partition, sampling
from gapmix.data.partitioning.partition import build_partition, build_partitions, is_dask, is_lazy
from gapmix.data.partitioning.sampling import RawDataset
from gapmix.parallel.partitions import LocalPartitions
from gapmix.utils.errors import InputError
from gapmix.utils.typing import ColumnName
from gapmix.utils.validation import make_unknown_name_error

_BATCHES_PER_PARTITION = 4  # each partition of a LazyFrame scans the entire table, so partitions are large


def _sample_subjects(frame: pd.DataFrame, subject: ColumnName, sampling_interval: int) -> pd.DataFrame:
    """Return the rows of about one in `sampling_interval` subjects, selected by the hash of their keys."""
    return frame[pd.util.hash_pandas_object(frame[subject], index=False) % sampling_interval == 0]


def partition_by_subject(X: Any, subject: ColumnName, time: ColumnName, weights: object) -> object:
    """Return a lazy long table `X` as a `RawDataset` that splits no subject. Return any other table unchanged."""
    if not is_lazy(X) or time is None:
        return X
    names = list(X.columns if is_dask(X) else X.collect_schema())
    if subject is None or not isinstance(weights, str | None):
        raise InputError(
            "A lazy long table needs a subject, and sample_weight must be None or a column name; "
            f"got subject={subject!r} and a sample_weight of type {type(weights).__name__}."
        )
    if subject not in names:
        raise make_unknown_name_error("column for subject", subject, names)
    n_rows = len(X) if is_dask(X) else X.select(pl.len()).collect().item()
    sampling_interval = -(-n_rows // sampling.SAMPLE_ROWS) or 1
    if is_dask(X):
        select_sample = partial(_sample_subjects, subject=subject, sampling_interval=sampling_interval)
        sampled_rows = X.map_partitions(select_sample).compute()
        partitions = build_partitions(X.shuffle(on=subject), None, weights)
    else:
        hashes = pl.col(str(subject)).hash()
        sampled_rows = X.filter(hashes % sampling_interval == 0).collect()
        n_partitions = -(-n_rows // (_BATCHES_PER_PARTITION * partition.BATCH_ROWS))
        partitions = LocalPartitions(
            lambda: (
                build_partition(index, X.filter(hashes % n_partitions == index).collect(), None, weights)
                for index in range(n_partitions)
            )
        )
    sample = build_partition(0, sampled_rows, None, weights)
    if sample is None:
        raise InputError("X has too few subjects to be processed in partitions. Collect it into memory.")
    return RawDataset(sample, partitions, n_unsampled=n_rows - len(sampled_rows))
