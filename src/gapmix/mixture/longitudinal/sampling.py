"""Sample new subjects from a fitted longitudinal model."""

from collections.abc import Mapping

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.panel.decoding import build_placeholder_panel, decode_samples, label_times
from gapmix.data.panel.reader import PanelReader
from gapmix.data.panel.timeline import Timeline
from gapmix.data.schema.dependencies import get_block_group
from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.data.schema.schema import Schema
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.model import LATENT
from gapmix.query.density import Box
from gapmix.utils.errors import InputError
from gapmix.utils.memory import check_memory
from gapmix.utils.text import format_list
from gapmix.utils.typing import Array, ColumnName, FloatArray

_BYTES_PER_SAMPLED_CELL = 64.0


def sample_subjects(
    mixture: FittedMixture,
    reader: PanelReader,
    n_subjects: int,
    times: FloatArray,
    given: Mapping[ColumnName, object],
    rng: np.random.Generator,
) -> dict[ColumnName, Array]:
    """Return the columns of `n_subjects` new subjects at `times`, by name, in the long or wide layout of `reader`.

    `given` holds the value of each covariate.
    """
    schema, panel = mixture.schema, mixture.schema.panel
    assert panel is not None
    n_cells = n_subjects * len(times) * len(schema.used_indices)
    check_memory(_BYTES_PER_SAMPLED_CELL * n_cells, f"A sample of {n_subjects:,} subjects", "Sample in batches.")
    subjects = np.arange(n_subjects).repeat(len(times))
    timeline = Timeline(subjects, np.tile(times, n_subjects), np.arange(len(subjects)), {})
    covariates = _build_covariate_columns(schema, given, len(subjects))
    table = build_placeholder_panel(schema, timeline, covariates)
    if panel.has_curves:
        samples = _sample_curves(mixture, table, rng)
    else:
        samples = _sample_markov_sequences(mixture, panel, table, timeline, rng)
    columns = {schema.names[index]: decode_samples(schema, index, values) for index, values in samples.items()}
    columns |= covariates
    if reader.wide_layout:
        return {
            wave_name: values[wave :: len(times)]
            for name, values in columns.items()
            for wave, wave_name in enumerate(reader.wide_layout.columns[name])
        }
    columns[reader.time] = label_times(timeline.times, panel)
    if reader.subject is not None:
        columns[reader.subject] = subjects
    return columns


def _build_covariate_columns(
    schema: Schema, given: Mapping[ColumnName, object], n_rows: int
) -> dict[ColumnName, Array]:
    names = [schema.names[index] for index in schema.covariate_indices]
    if absent_names := [name for name in names if name not in given]:
        raise InputError(
            f"The model has no distribution of its covariates, so `given` must set {format_list(absent_names)}."
        )
    if unknown_names := [name for name in given if name not in names]:
        raise InputError(f"`given` sets only covariates; got {format_list(unknown_names)}.")
    return {name: np.full(n_rows, given[name]) for name in names}


def _sample_curves(mixture: FittedMixture, table: EncodedTable, rng: np.random.Generator) -> dict[int, Array]:
    """Return encoded samples of each outcome of a growth mixture, by column index."""
    components = mixture.model.latent.sample_components(mixture.parameters[LATENT], table, rng)
    samples = {}
    for name, family in mixture.model.families.items():
        values = family.simulate_block(mixture.parameters[name], components, table, rng).values
        (column,) = family.columns
        if column.levels:  # convert 0 and 1 to level codes, which start at 1
            values = np.add(column.level_order, 1)[values.astype(np.intp)]
        samples[family.column_indices[0]] = values
    return samples


def _sample_markov_sequences(
    mixture: FittedMixture, panel: PanelSpec, table: EncodedTable, timeline: Timeline, rng: np.random.Generator
) -> dict[int, Array]:
    """Return encoded samples of each column of a latent transition model, by column index."""
    components = table.remove_padding(mixture.model.latent.sample_components(mixture.parameters[LATENT], table, rng))
    samples: dict[int, Array] = {}
    for name, distributions in mixture.components.items():
        wave = get_block_group(name)
        # A wave-specific block supplies only the rows of its wave.
        in_block = True if wave is None else panel.find_wave_indices(timeline.times) == wave
        block_samples = distributions.sample_columns(components, Box(), list(distributions.local_indices), rng)
        for index, values in block_samples.items():
            samples[index] = np.where(in_block, values, samples.get(index, values))
    return samples
