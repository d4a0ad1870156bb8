"""Missingness indicators as binary columns, with a missing rate for each component and column."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gapmix.data.codecs.levels import CategoricalCodec
from gapmix.mixture.families.categorical import CategoricalFamily, CategoricalParameters
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.submodel import ParameterRow


class MissingnessFamily(CategoricalFamily, replayable=True):
    """The categorical family, applied to a table's missingness indicators instead of its values."""

    is_generative = False

    @cached_property
    def codecs(self) -> list[CategoricalCodec]:
        missing_rates = [column.missing_fraction for column in self.columns]
        return [
            CategoricalCodec(levels=(False, True), frequencies=np.array([1 - rate, rate])) for rate in missing_rates
        ]

    def build_components(self, parameters: CategoricalParameters) -> ComponentDistributions:
        """Return distributions over no columns, because queries and samples refer to complete rows."""
        return ComponentDistributions([], NotImplemented)

    def describe_parameters(self, parameters: CategoricalParameters) -> Iterator[ParameterRow]:
        for column_index, rates in zip(self.column_indices, parameters.probabilities[0, :, 1::2].T, strict=True):
            yield ParameterRow(column_index, "missing", rates, "probability", caption="(missing)")
