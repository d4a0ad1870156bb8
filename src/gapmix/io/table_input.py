"""One interface to a single file or a directory of files, for callers that fit a model and write the rows back."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import polars as pl

from gapmix.data.partitioning.partition import Partition
from gapmix.data.partitioning.sampling import SAMPLE_ROWS, RawDataset, sample_partition_rows
from gapmix.io.directories import is_directory_or_glob, list_file_slices
from gapmix.io.options import ReadOptions
from gapmix.io.partitioned import FileTransform, LevelCounts, PartitionedTable, update_level_counts
from gapmix.io.reading import read_file
from gapmix.io.round_trip import write_in_original_format
from gapmix.io.table_file import TableFile
from gapmix.parallel.threads import limit_threads
from gapmix.utils.typing import VectorLike


@dataclass(frozen=True)
class TableInput:
    """An opened file, directory or glob.

    Attributes
    ----------
    file : TableFile
        The table of a single file. For several files, a random sample of their rows or their first slice.
    partitioned : PartitionedTable or None
        All rows of several files.
    n_unsampled : int
        The number of rows that the random sample omits.
    """

    file: TableFile
    partitioned: PartitionedTable | None = None
    n_unsampled: int = 0

    @property
    def is_partitioned(self) -> bool:
        """True for a directory or glob."""
        return self.partitioned is not None

    def build_dataset(
        self,
        table: pl.DataFrame,
        *,
        target: str | None = None,
        weights: VectorLike | None = None,
        weights_column: str | None = None,
    ) -> RawDataset:
        """Return all rows in a form that an estimator's `fit` accepts as X.

        `table` holds the columns of `file.frame` to model, and `weights` the validated values of `weights_column`.
        """
        sample = Partition(table, self.file.frame[target] if target else None, weights)
        if self.partitioned is None:
            return RawDataset(sample)
        partitions = self.partitioned.to_partitions(table.columns, target, weights_column)
        return RawDataset(sample, partitions, n_unsampled=self.n_unsampled)

    def write_transformed(self, path: str, transform: FileTransform, missing_text: str = "") -> int:
        """Write `transform` of the rows in their original format, and return the number of input rows.

        Several files give a directory at `path`. `missing_text` applies only to a single file.
        """
        if self.partitioned is not None:
            return self.partitioned.write_transformed(path, transform)
        write_in_original_format(transform(self.file), self.file, path, missing_text)
        return self.file.frame.height


def open_table_input(
    path: str,
    options: ReadOptions,
    *,
    string_columns: Collection[str] = (),
    seed: int | None = None,
    use_dask: bool = False,
) -> TableInput:
    """Read a single file, or open a directory or glob.

    For several files, the rows are sampled in one scan, using `seed`. If it is None, only the first slice is
    read. `string_columns` and `use_dask` are as in `PartitionedTable`.
    """
    if not is_directory_or_glob(path):
        file = read_file(path, options)
        options.check_column_names(file.frame.columns)
        return TableInput(file)
    table = PartitionedTable(list_file_slices(path), options, string_columns, use_dask=use_dask)
    first_file = table.read_slice(table.slices[0])
    if seed is None:
        return TableInput(first_file, table)
    with limit_threads(-1):
        sample = sample_partition_rows(table.to_partitions(), SAMPLE_ROWS, seed)
    frame = sample.rows[0]
    warnings = first_file.warnings
    if first_file.text is not None:
        level_counts: LevelCounts = {}
        update_level_counts(level_counts, frame)
        table, spelling_warnings = table.unify_spellings(level_counts)
        frame = table.apply_spellings(frame)
        warnings = warnings + spelling_warnings
    file = replace(first_file, frame=frame, text=None, warnings=warnings)
    return TableInput(file, table, n_unsampled=sample.n_rows - len(sample.keys))
