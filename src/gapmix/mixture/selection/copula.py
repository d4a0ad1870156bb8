"""Test whether the classes of a numeric table only approximate non-normal marginal distributions."""

import numpy as np
lazy from scipy.special import logsumexp, ndtr, ndtri

from gapmix.data.column_types import NUMBERS
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.mixture.families.marginals import NormalMarginal
from gapmix.mixture.families.registry import TIED_COVARIANCE_TYPES
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.model import MixtureModel
from gapmix.mixture.selection.thresholds import SELECTION_THRESHOLDS
from gapmix.mixture.submodel import MixturePrior
from gapmix.utils.typing import FloatArray


def is_copula_better(mixture: FittedMixture, table: EncodedTable) -> bool:
    """Return True if a Gaussian copula with the marginals of `mixture` fits the complete rows better than `mixture`.

    The result is False if a modeled column is not numeric, or too few rows are complete.
    """
    used_indices = mixture.schema.used_indices
    if used_indices != mixture.schema.get_block_indices(NUMBERS):
        return False
    is_complete = ~np.isnan(table.blocks[NUMBERS].values[:, : table.n_rows]).any(axis=0)
    rows = np.flatnonzero(is_complete * table.unit_weights)
    min_rows = max(
        SELECTION_THRESHOLDS.min_complete_fraction * table.n_rows,
        SELECTION_THRESHOLDS.min_complete_rows_per_column * len(used_indices),
    )
    if len(rows) < min_rows:
        return False
    table = table.take_units(rows)
    mixture_log_density = mixture.map_posterior(table, lambda chunk: chunk.compute_log_likelihood()[0])
    gains = _compute_copula_log_density(mixture, table) - mixture_log_density
    # Each additional parameter raises the log-likelihood by 1/2 in expectation.
    n_extra_parameters = mixture.model.n_parameters - _count_copula_parameters(mixture)
    return bool(table.unit_weights @ gains + n_extra_parameters / 2 > 0)


def _compute_copula_log_density(mixture: FittedMixture, table: EncodedTable) -> FloatArray:
    """Fit a Gaussian copula to the complete `table`, and return each row's log-density without constants."""
    distributions = mixture.components[NUMBERS]
    columns = table.blocks[NUMBERS].values[:, : table.n_rows]
    marginal_log_density = np.zeros(table.n_rows)
    column_scores = []
    for column_index, values in zip(distributions.local_indices, columns, strict=True):
        marginal = distributions.get_marginal(column_index)
        assert isinstance(marginal, NormalMarginal)
        z_scores = (values[:, None] - marginal.means) / marginal.sds
        marginal_log_density += logsumexp(-0.5 * z_scores**2, axis=1, b=mixture.mixing_weights / marginal.sds)
        column_scores.append(ndtri(np.clip(ndtr(z_scores) @ mixture.mixing_weights, 1e-9, 1 - 1e-9)))
    normal_scores = np.array(column_scores)
    weights = table.unit_weights
    covariance = normal_scores * weights @ normal_scores.T / weights.sum() + 1e-9 * np.eye(len(normal_scores))
    quadratic_form = (normal_scores * (normal_scores - np.linalg.solve(covariance, normal_scores))).sum(axis=0)
    return marginal_log_density + 0.5 * (quadratic_form - np.linalg.slogdet(covariance)[1])


def _count_copula_parameters(mixture: FittedMixture) -> int:
    """Count the parameters of the marginals, and the correlations of the copula."""
    n_columns = len(mixture.schema.used_indices)
    covariance_type = "tied_diag" if mixture.covariance_type in TIED_COVARIANCE_TYPES else "diag"
    marginal_model = MixtureModel.from_schema(
        mixture.schema, len(mixture.mixing_weights), covariance_type, MixturePrior(0.0, 0.0)
    )
    return marginal_model.n_parameters + n_columns * (n_columns - 1) // 2
