"""Build the placeholder table that a panel model's sampler takes, and decode the sampled values and times."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gapmix.data.adapters.factory import open_table
from gapmix.data.adapters.views import ColumnSelection
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.factor import Cells, Factor, as_level
from gapmix.data.panel.encoding import encode_panel
from gapmix.data.panel.timeline import Timeline
from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.data.schema.schema import Schema
from gapmix.utils.arrays import UNWEIGHTED
from gapmix.utils.errors import InputError, suppress_warnings
from gapmix.utils.typing import Array, ColumnName, FloatArray


def build_placeholder_panel(schema: Schema, timeline: Timeline, covariates: Mapping[ColumnName, Array]) -> EncodedTable:
    """Encode a table on `timeline` that has the given `covariates`, and an arbitrary valid value in other columns."""
    n_rows = len(timeline.times)
    used_indices = schema.used_indices
    cells = {}
    for index, column in zip(used_indices, schema.get_columns(used_indices), strict=True):
        placeholder = column.levels[0] if column.is_categorical else column.coding.minimum
        cells[str(index)] = covariates.get(column.name, np.full(n_rows, placeholder))
    base_indices = [used_indices.index(index) if index in used_indices else None for index in range(len(schema.names))]
    schema_without_parsers = replace(schema, columns=tuple(replace(column, parser=None) for column in schema.columns))
    with suppress_warnings():
        adapter = ColumnSelection(open_table(cells), schema.names, base_indices)
        table = encode_panel(adapter, schema_without_parsers, timeline, UNWEIGHTED)
    if not table.total_weight:
        raise InputError("given has a covariate level that the model has not seen.")
    return table


def decode_samples(schema: Schema, column_index: int, samples: Array) -> Array:
    """Convert a model's `samples` of one column to an array of its levels or numbers."""
    cells: Cells = schema.columns[column_index].coding.decode_samples(samples)
    return np.array(cells.values)[cells.codes - 1] if isinstance(cells, Factor) else cells


def label_times(times: FloatArray, panel: PanelSpec) -> Array:
    """Return `times` as dates, as wave names if those are not numbers, or else as integers where possible."""
    if panel.is_dated:
        return panel.restore_times(times)
    if panel.waves and np.isin(times, panel.waves).all() and panel.wave_names[0] != str(as_level(panel.waves[0])):
        return np.take(panel.wave_names, panel.find_wave_indices(times))
    return times if (times % 1).any() else times.astype(np.int64)
