"""Read a long or wide input table as a long table with a timeline."""

from typing import NamedTuple

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.panel.encoding import encode_panel
from gapmix.data.panel.thresholds import THRESHOLDS
from gapmix.data.panel.timeline import Timeline, read_timeline
from gapmix.data.panel.wide import WideLayout
from gapmix.data.partitioning.partition import Partition
from gapmix.data.reason import ColumnReason
from gapmix.data.schema.matching import match_columns
from gapmix.data.schema.schema import Schema
from gapmix.utils.records import stored
from gapmix.utils.typing import ColumnName, FloatArray
from gapmix.utils.validation import make_unknown_name_error

_HEAD_ROWS = 2048  # the first rows reject most columns cheaply


@stored("panel_reader", "subject time model_name", wide="wide_layout")
class PanelReader(NamedTuple):
    """Converts input tables to long format.

    Attributes
    ----------
    subject, time : hashable or None
        The names of a long table's key columns. Without `subject`, all rows belong to one subject.
    wide_layout : WideLayout or None
        The layout of a wide table; None for a long one.
    model_name : str
        The estimator's name in error messages.
    """

    subject: ColumnName
    time: ColumnName
    wide_layout: WideLayout | None
    model_name: str

    def read_long_table(
        self, adapter: TableAdapter, schema: Schema | None, has_curves: bool
    ) -> tuple[TableAdapter, Timeline]:
        """Return the table in long format, matched to `schema` unless that is None, and its timeline."""
        if self.wide_layout:
            adapter, timeline = self.wide_layout.to_long(adapter, self.model_name)
        else:
            for name in (self.subject, self.time):
                if name is not None and name not in adapter.names:
                    raise make_unknown_name_error("column for subject or time", name, adapter.names)
            subject_index = None if self.subject is None else adapter.names.index(self.subject)
            fitted_panel = schema.panel if schema else None
            timeline = read_timeline(adapter, subject_index, adapter.names.index(self.time), fitted_panel, has_curves)
        return (match_columns(schema, adapter, self.model_name) if schema else adapter), timeline

    def encode_partition(self, partition: Partition, schema: Schema, weight_scale: float = 1.0) -> EncodedTable:
        """Encode `partition` under `schema`, with its explicit weights multiplied by `weight_scale`."""
        has_curves = bool(schema.panel and schema.panel.has_curves)
        long_table, timeline = self.read_long_table(partition.adapter, schema, has_curves)
        return encode_panel(long_table, schema, timeline, weight_scale * self.expand_weights(partition))

    def expand_weights(self, partition: Partition) -> FloatArray:
        """Return the weights of `partition` for the rows of its long format."""
        return partition.weights.repeat(len(self.wide_layout.times)) if self.wide_layout else partition.weights


def find_exclusion_reason(adapter: TableAdapter, column_index: int, timeline: Timeline) -> ColumnReason | None:
    """Return `CONSTANT_WITHIN_SUBJECT` or `DETERMINED_BY_TIME` if a column is not a repeated measure, or else None."""
    numbers = adapter.get_stored_numbers(column_index)
    cells = adapter.get_factor(column_index).codes if numbers is None else numbers
    is_observed = ~adapter.get_missing_mask(column_index)
    rows = timeline.order[is_observed[timeline.order]]
    earlier, later = timeline._replace(order=rows).consecutive_rows
    if len(earlier) <= THRESHOLDS.min_row_pairs:
        return None
    if (cells[earlier] == cells[later]).all():
        return ColumnReason.CONSTANT_WITHIN_SUBJECT
    if numbers is not None:
        # Multiplying by 1.0 prevents wraparound in unsigned integers.
        rates = (1.0 * numbers[later] - numbers[earlier]) / (timeline.times[later] - timeline.times[earlier])
        median_rate = np.median(rates[:_HEAD_ROWS])
        if median_rate:
            is_typical = np.isclose(rates, median_rate, rtol=THRESHOLDS.rate_tolerance, atol=0)
            if is_typical.mean() > THRESHOLDS.min_constant_rate_fraction:
                return ColumnReason.DETERMINED_BY_TIME
    for subset in (rows[:_HEAD_ROWS], rows):
        _, first_indices, time_indices = np.unique(timeline.times[subset], return_index=True, return_inverse=True)
        if (cells[subset] != cells[subset[first_indices]][time_indices]).any():
            return None
    return ColumnReason.DETERMINED_BY_TIME if len(rows) > len(first_indices) + THRESHOLDS.min_row_pairs else None
