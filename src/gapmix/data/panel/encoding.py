"""Encode a long table: as one unit of rows per subject for Markov models, or one row per subject for growth models."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column_types import COLUMN_TYPES
from gapmix.data.encoding.blocks import Block
from gapmix.data.encoding.encoded_table import EncodedTable, pad_weights
from gapmix.data.encoding.encoder import build_covariate_matrix, encode_table, read_covariate_cells
from gapmix.data.panel.timeline import Timeline, extract_subject_values
from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.data.schema.schema import Schema
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.utils.arrays import concatenate_ranges
from gapmix.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class SeriesBlock(Block):
    """The observed values of one column, concatenated by subject. A binary column holds 0 and 1.

    Attributes
    ----------
    starts : ndarray of shape (n_padded + 1,)
        The offset of each subject's values, followed by their total number.
    times : ndarray of shape (n_values,)
        The scaled time of each value.
    waves : ndarray of shape (n_values,)
        The index of each value's residual variance.
    """

    starts: IntArray
    times: FloatArray
    waves: IntArray

    @property
    def subject_indices(self) -> IntArray:
        """The subject of each value."""
        return np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))

    def take_rows(self, rows: IntArray) -> Self:
        lengths = np.diff(self.starts)[rows]
        starts = np.append(0, lengths.cumsum())
        cells = concatenate_ranges(self.starts[rows], lengths)
        return replace(self, values=self.values[cells], starts=starts, times=self.times[cells], waves=self.waves[cells])

    def find_observed_rows(self) -> BoolArray:
        return np.diff(self.starts) > 0


def _extract_subject_weights(weights: FloatArray, timeline: Timeline) -> FloatArray:
    if not len(weights):
        return np.ones(timeline.n_subjects)
    return extract_subject_values("sample_weight", weights, timeline.subjects)


def build_series_block(column_index: int, values: FloatArray, timeline: Timeline, panel: PanelSpec) -> SeriesBlock:
    """Group a column's encoded `values`, of shape (n_rows,) with NaN for missing values, by subject."""
    rows = timeline.order[~np.isnan(values[timeline.order])]
    lengths = np.bincount(timeline.subjects[rows], minlength=pad_to_vector_width(timeline.n_subjects))
    times = timeline.times[rows]
    time_center, time_scale = panel.time_scale
    return SeriesBlock(
        column_indices=[column_index],
        values=values[rows],
        n_incomplete=1,
        starts=np.append(0, lengths.cumsum()),
        times=(times - time_center) / time_scale,
        waves=panel.find_wave_indices(times) if panel.variance_by_wave else np.zeros(len(rows), dtype=np.intp),
    )


def _encode_growth_panel(
    adapter: TableAdapter, schema: Schema, panel: PanelSpec, timeline: Timeline, weights: FloatArray
) -> EncodedTable:
    row_table = encode_table(adapter, replace(schema.without_covariates(), panel=None))
    blocks: dict[str, Block] = {}
    for name, (index,) in schema.blocks.items():
        column = schema.columns[index]
        block = row_table.blocks[str(COLUMN_TYPES[column.type].block)]
        cells = block.values[block.column_indices.index(index), : adapter.n_rows]
        values = np.where(cells > 0, cells == column.level_order[1] + 1, np.nan) if column.levels else cells
        blocks[name] = build_series_block(index, values, timeline, panel)
    is_observed = np.logical_or.reduce([block.find_observed_rows() for block in blocks.values()])
    subject_weights = pad_weights(_extract_subject_weights(weights, timeline)) * is_observed
    table = EncodedTable(blocks, subject_weights, timeline.n_subjects)
    covariate_indices = schema.covariate_indices
    if not covariate_indices:
        return table
    row_cells = read_covariate_cells(schema.apply_parsers(adapter), schema, covariate_indices)[: adapter.n_rows]
    subject_cells = np.zeros((len(table.weights), len(covariate_indices)))
    for out_column, index in enumerate(covariate_indices):
        subject_cells[: table.n_rows, out_column] = extract_subject_values(
            f"Covariate {schema.names[index]!r}", row_cells[:, out_column], timeline.subjects
        )
    covariates = build_covariate_matrix(subject_cells, schema.get_columns(covariate_indices))
    return replace(table, covariates=covariates, weights=table.weights * covariates[0])


def _encode_markov_panel(
    adapter: TableAdapter, schema: Schema, panel: PanelSpec, timeline: Timeline, weights: FloatArray
) -> EncodedTable:
    steps = timeline.compute_steps(panel)
    table = encode_table(adapter, schema.without_covariates(), groups=np.resize(steps, pad_to_vector_width(len(steps))))
    is_usable = table.unit_weights > 0
    min_length = 0
    if schema.covariate_indices:
        cells = read_covariate_cells(schema.apply_parsers(adapter), schema, schema.covariate_indices)
        cells[: adapter.n_rows] = timeline.fill_missing_within_subjects(cells[: adapter.n_rows])
        table = replace(table, covariates=build_covariate_matrix(cells, schema.get_columns(schema.covariate_indices)))
        is_usable &= table.covariates[0, : adapter.n_rows] > 0
        # The class proportions at later waves are then means over all subjects, including those who dropped out.
        min_length = len(panel.waves)
    has_usable_row = np.bincount(timeline.subjects, is_usable) > 0
    subject_weights = _extract_subject_weights(weights, timeline) * has_usable_row
    return table.group_rows_into_units(timeline.subjects, steps, subject_weights, min_length, panel.is_long)


def encode_panel(adapter: TableAdapter, schema: Schema, timeline: Timeline, weights: FloatArray) -> EncodedTable:
    """Encode a long table with row `weights`. The units of the result are the subjects of `timeline`, in order."""
    assert schema.panel is not None
    encode = _encode_growth_panel if schema.panel.has_curves else _encode_markov_panel
    return encode(adapter, schema, schema.panel, timeline, weights)
