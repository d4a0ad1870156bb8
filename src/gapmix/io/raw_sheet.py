"""The unparsed cells of a delimited file or worksheet, with their line numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from gapmix.data.parsing.number_grammar import PLAIN_NUMBER
from gapmix.utils.typing import IntArray

# The number of rows that the layout heuristics inspect.
DETECTION_ROWS = 200


class RawRow(NamedTuple):
    """The text of a row's cells, and the number of the line on which the row starts."""

    line: int
    cells: Sequence[str]


@dataclass(frozen=True)
class RawSheet:
    """A frame of unparsed strings, and the line number of each of its rows."""

    text: pl.DataFrame
    lines: IntArray

    def drop_rows(self, mask: pl.Series) -> RawSheet:
        """Return the sheet without the rows where `mask` is True."""
        return RawSheet(self.text.filter(~mask), self.lines[~mask.to_numpy()])

    def take_head(self, n_rows: int) -> RawSheet:
        """Return the first `n_rows` rows."""
        return RawSheet(self.text.head(n_rows), self.lines[:n_rows])


def is_number(cell: str) -> bool:
    """Return True if `cell` is a number with either decimal mark, and with no unit or thousands separator."""
    return bool(PLAIN_NUMBER.fullmatch(cell.strip()))
