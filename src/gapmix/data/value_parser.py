"""The interface for columns whose stored cells differ from the values that are modeled."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from gapmix.data.factor import Cells, Factor
from gapmix.data.reason import ColumnReason
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

type CellUpdates = dict[int, tuple[IntArray, Cells]]  # column index: (row indices, new cells)


class RawTable(Protocol):
    """Read access to a table's cells as they are stored."""

    n_rows: int

    def get_factor(self, column_index: int) -> Factor:
        """Return a column as a factor."""

    def read_numbers(self, column_indices: Sequence[int]) -> FloatArray:
        """Return columns as an array of shape (n_columns, n_rows), with NaN for missing values."""

    def get_missing_mask(self, column_index: int) -> BoolArray:
        """Return a mask of the rows in which a column is missing."""


class ValueParser:
    """Converts between stored cells and modeled values, such as -999 for a missing value or a blank for "no".

    Attributes
    ----------
    type_name : str
        The parser's name in ``column_types``; empty if it cannot be requested.
    is_date : bool
        Whether the parsed values are days since 1970-01-01.
    parameterized_reason : ColumnReason
        The reason whose display text `describe_parameters` provides, if any.
    """

    type_name: ClassVar[str] = ""
    is_date: ClassVar[bool] = False
    parameterized_reason: ClassVar[ColumnReason] = ColumnReason.NONE

    def parse_column(self, table: RawTable, column_index: int) -> Cells:
        """Return the modeled values of a column of `table`."""
        raise NotImplementedError

    def format_cells(self, column_index: int, values: Cells) -> dict[int, Cells]:
        """Invert `parse_column`: return the stored cells that represent `values`, by column index."""
        return {column_index: values}

    def build_updates(self, table: RawTable, column_index: int, rows: IntArray, values: Cells) -> CellUpdates:
        """Return the updates that write `values` into `rows`. Cells that are not stored as missing stay unchanged."""
        is_missing = table.get_missing_mask(column_index)[rows]
        cells = self.format_cells(column_index, values)[column_index]
        new_cells = Factor(cells.codes[is_missing], cells.values) if isinstance(cells, Factor) else cells[is_missing]
        return {column_index: (rows[is_missing], new_cells)}

    def parse_literal(self, literal: object) -> Any:
        """Return the modeled value of a query literal that is written like the stored cells."""
        return literal

    def parse_cell(self, cell: object) -> object:
        """Return one stored cell as evidence for a query: None for a sentinel, or the level that a blank represents."""
        return cell

    def format_values(self, values: Sequence[object] | Array) -> Sequence[object] | Array:
        """Return a sequence of modeled values in the form that query results show."""
        return values

    def get_member_indices(self, column_index: int) -> Sequence[int]:
        """Return the indices of the stored columns that together represent the modeled column `column_index`."""
        return (column_index,)

    def get_indicated_level(self, column_index: int) -> tuple[int, str] | None:
        """Return the modeled column's index and level if `column_index` is a one-hot indicator, and otherwise None."""
        return None

    def describe_parameters(self) -> str:
        """Return the display text of `parameterized_reason`."""
        return self.parameterized_reason.description


def describe_reason(reason: ColumnReason, parser: ValueParser | None) -> str:
    """Return the display text of `reason`, including the parameters of `parser` where they belong to it."""
    if parser is not None and reason is parser.parameterized_reason:
        return parser.describe_parameters()
    return reason.description
