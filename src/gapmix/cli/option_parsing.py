"""Parse the option values that list columns, column types and missing-value markers."""

import re
from collections.abc import Collection, Iterable, Sequence

lazy from gapmix.data.column_types import COLUMN_TYPES
lazy from gapmix.data.detection.assignment import PARSER_TYPE_NAMES
lazy from gapmix.utils.validation import make_unknown_name_error


def split_commas(values: Iterable[str], column_names: Collection[str] = ()) -> list[str]:
    """Split each of `values` at commas, unless it is one of `column_names`. Empty entries are dropped."""
    entries = []
    for value in values:
        entries += [value] if value in column_names else value.split(",")
    return [entry.strip() for entry in entries if entry.strip()]


def parse_column_names(values: Iterable[str], column_names: Sequence[str]) -> list[str]:
    """Return the column names that `values` list. Raise `InputError` for one that is not in `column_names`."""
    names = split_commas(values, column_names)
    for name in names:
        if name not in column_names:
            raise make_unknown_name_error("column", name, column_names)
    return names


def parse_column_types(values: Iterable[str]) -> tuple[dict[str, str], str | None]:
    """Parse ``--types``. Return the types by column name, and the type of all other columns or None."""
    # A comma ends an entry only after a type name, so that a column name may contain commas.
    separator = "|".join(f"(?<={type_name})," for type_name in (*COLUMN_TYPES, *PARSER_TYPE_NAMES))
    column_types = {}
    for value in values:
        for entry in filter(None, re.split(separator, value)):
            name, _, type_name = entry.rpartition("=")
            column_types[name.strip()] = type_name.strip()
    default_type = column_types.pop("", None)
    return column_types, default_type


def parse_missing_markers(values: Iterable[str]) -> dict[str | None, list[str]]:
    """Parse ``--na`` into markers by column name. The key None holds the markers of all columns.

    A column name applies up to the end of its value: in "-99,age=-1,-2", both -1 and -2 are markers for age.
    """
    markers: dict[str | None, list[str]] = {}
    for value in values:
        column_name = None
        for entry in split_commas([value]):
            prefix, _, suffix = entry.rpartition("=")
            marker = entry
            if prefix.strip("<> "):  # an entry such as "<=0.1" is a marker, and names no column
                column_name, marker = prefix.strip(), suffix.strip()
            markers.setdefault(column_name, []).append(marker)
    return markers
