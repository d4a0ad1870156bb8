"""Concatenate the files of a `PartitionedTable` into one Polars frame, eagerly or lazily."""

from collections.abc import Iterable, Iterator

import polars as pl
from polars.io.plugins import register_io_source

from gapmix.io.directories import FileSlice
from gapmix.io.partitioned import (
    LevelCounts,
    PartitionedTable,
    compute_common_schema,
    format_slice_warning,
    get_observed_dtypes,
    update_level_counts,
)
from gapmix.io.table_file import TableFile
from gapmix.utils.errors import InputError, NoRowsError, warn_user
from gapmix.utils.text import format_list


def collect_partitions(table: PartitionedTable) -> pl.DataFrame:
    """Read every slice of `table` into memory, and return their rows in order."""
    files = [table.read_slice(file_slice) for file_slice in table.slices]
    table, schema = _reconcile_files(table, files)
    return pl.concat(
        _cast_to_schema(file.frame if file.text is None else table.apply_spellings(file.frame), schema)
        for file in files
        if file.frame.height
    )


def scan_partitions(table: PartitionedTable) -> pl.LazyFrame:
    """Read `table` once to determine its schema, and return a LazyFrame that reads it again a slice at a time."""
    reconciled, schema = _reconcile_files(table, map(table.read_slice, table.slices))

    def iter_frames(
        columns: list[str] | None, predicate: pl.Expr | None, max_rows: int | None, batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        n_rows_read = 0
        for file_slice in reconciled.slices:
            if max_rows is not None and n_rows_read >= max_rows:
                return
            frame = reconciled.read_slice(file_slice).frame
            if not frame.height:
                continue
            frame = _cast_to_schema(frame if max_rows is None else frame.head(max_rows - n_rows_read), schema)
            n_rows_read += frame.height
            if predicate is not None:
                frame = frame.filter(predicate)
            yield frame if columns is None else frame.select(columns)

    return register_io_source(iter_frames, schema=schema)


def _reconcile_files(table: PartitionedTable, files: Iterable[TableFile]) -> tuple[PartitionedTable, pl.Schema]:
    """Return `table` with one spelling for each level, and the common schema of `files`, which are its slices.

    Each distinct warning of the files is issued once.
    """
    schemas: dict[FileSlice, pl.Schema] = {}
    level_counts: LevelCounts = {}
    messages = []
    for file_slice, file in zip(table.slices, files, strict=True):
        messages += [format_slice_warning(warning, file_slice) for warning in file.warnings]
        if file.frame.height:
            schemas[file_slice] = get_observed_dtypes(file.frame)
        if file.text is not None:
            update_level_counts(level_counts, file.frame)
    if not schemas:
        raise NoRowsError(
            f"The files have no rows: {format_list(dict.fromkeys(entry.path for entry in table.slices), 3)}."
        )
    _check_compatible_schemas(schemas, table.options.option_names.as_text)
    table, spelling_warnings = table.unify_spellings(level_counts)
    for message in dict.fromkeys([*messages, *(warning.message for warning in spelling_warnings)]):
        warn_user(message)
    common_schema = compute_common_schema(schemas.values())
    # A column without values is a string column, as it is in a single text file.
    return table, pl.Schema({name: pl.String if dtype == pl.Null else dtype for name, dtype in common_schema.items()})


def _check_compatible_schemas(schemas: dict[FileSlice, pl.Schema], as_text_option: str) -> None:
    """Raise `InputError` if the slices have different columns, or a column is numeric in only some of them."""
    first_slice, first_schema = next(iter(schemas.items()))
    numeric_paths: dict[str, str] = {}
    non_numeric_paths: dict[str, str] = {}
    for file_slice, schema in schemas.items():
        if unmatched := sorted(schema.keys() ^ first_schema.keys()):
            raise InputError(
                f"{first_slice.path} and {file_slice.path} have different columns: {format_list(unmatched)}."
            )
        for name, dtype in schema.items():
            if dtype != pl.Null:
                (numeric_paths if dtype.is_numeric() else non_numeric_paths).setdefault(name, file_slice.path)
            if name in numeric_paths and name in non_numeric_paths:
                raise InputError(
                    f"Column {name!r} is numeric in {numeric_paths[name]} but not in {non_numeric_paths[name]}. "
                    f"Correct it, or declare the column categorical ({as_text_option})."
                )


def _cast_to_schema(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Return `frame` with the column order and dtypes of `schema`."""
    return pl.DataFrame(
        [
            frame[name].cast(dtype) if frame[name].count() else pl.Series(name, dtype=dtype).clear(frame.height)
            for name, dtype in schema.items()
        ]
    )
