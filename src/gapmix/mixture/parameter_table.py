"""List a mixture's parameters in the original units of the columns."""

from typing import Any

import numpy as np

from gapmix.data.schema.dependencies import get_block_group
from gapmix.data.schema.schema import Schema
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.model import LATENT, MixtureModel, ParameterBatch
from gapmix.mixture.submodel import ParameterRow
from gapmix.utils.typing import FloatArray


def list_parameters(model: MixtureModel, batch: ParameterBatch) -> list[ParameterRow]:
    """Return the parameters of the first start: those of the latent structure, and then those of each column."""
    schema = model.schema
    rows = list(model.latent.describe_parameters(batch[LATENT]))
    if schema.covariate_indices == [schema.dependencies.group]:
        # The mixing weights of each group follow the overall ones.
        rows[1:1] = [
            ParameterRow(
                None,
                "share",
                compute_group_mixing_weights(model, batch, group_index),
                "probability",
                group=schema.groups[group_index],
            )
            for group_index in schema.columns[schema.covariate_indices[0]].level_order
        ]
    for name, family in model.families.items():
        family_rows = family.describe_parameters(batch[name])
        group_index = get_block_group(name)
        if group_index is None:
            rows += family_rows
        else:
            rows += [row._replace(group=schema.groups[group_index]) for row in family_rows]
    return sorted(rows, key=lambda row: -1 if row.column_index is None else row.column_index)


def compute_group_mixing_weights(model: MixtureModel, batch: ParameterBatch, group_index: int) -> FloatArray:
    """Return the first start's mixing weights (n_components,) in the observed group `group_index`."""
    covariates = {model.latent.column_indices[0]: group_index + 1}
    return model.latent.compute_mixing_weights(batch[LATENT], covariates)[0]


def build_parameter_table(mixture: FittedMixture) -> dict[str, Any]:
    """Return the columns of a long-format table with one row for each parameter of each component."""
    schema = mixture.schema
    rows = list_parameters(mixture.model, mixture.parameters)
    n_components = len(mixture.mixing_weights)
    columns: dict[str, Any] = {"component": [component for component in range(n_components) for _ in rows]}
    if schema.groups:
        columns["wave" if schema.panel else "group"] = [_format_optional(row.group) for row in rows] * n_components
    columns["column"] = [_format_column_name(schema, row) for row in rows] * n_components
    columns["parameter"] = [row.name for row in rows] * n_components
    columns["level"] = [_format_optional(row.level) for row in rows] * n_components
    columns["value"] = np.array([row.values for row in rows]).T.ravel()
    return columns


def _format_optional(value: object) -> str | None:
    return None if value is None else str(value)


def _format_column_name(schema: Schema, row: ParameterRow) -> str | None:
    if row.column_index is None:
        return row.caption or None
    return str(schema.names[row.column_index])
