"""Simulate tables from a mixture, and check the model's identifiability by simulation."""

from dataclasses import replace

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.schema.dependencies import get_block_group
from gapmix.distributions.formulas import factorize_inverse_hessian
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.model import LATENT, ParameterBatch
from gapmix.mixture.parameterization import ModelParameterization
from gapmix.utils.arrays import map_arrays
from gapmix.utils.seeds import make_rng

_MAX_RANK_TEST_PARAMETERS = 400  # the rank test is cubic in the number of parameters
_MAX_RANK_TEST_PATTERNS_PER_PARAMETER = 20  # a model with more response patterns is taken to be identified
_MIN_EIGENVALUE = 1e-13


def simulate_table(problem: EMProblem, parameters: ParameterBatch, rng: np.random.Generator) -> EncodedTable:
    """Return `problem.table` with simulated values in its observed cells, and the same missing cells and covariates."""
    table = problem.table
    components = problem.model.latent.sample_components(parameters[LATENT], table, rng)
    blocks = {
        name: family.simulate_block(parameters[name], components, table, rng)
        for name, family in problem.model.families.items()
    }
    return replace(table, blocks=blocks)


def is_identified(problem: EMProblem) -> bool:
    """Return True if the model is locally identified at a random parameter point.

    Only a model of categorical columns can fail. It is identified if the scores of simulated rows have full rank.
    """
    model = problem.model
    n_parameters = model.n_parameters
    log_n_patterns = sum(family.log_n_patterns for name, family in model.families.items() if not get_block_group(name))
    if problem.table.units is not None:  # a unit's response pattern spans all of its rows
        log_n_patterns *= problem.table.units.lengths.max()
    if log_n_patterns == np.inf or problem.n_components == 1:
        return True
    if n_parameters > _MAX_RANK_TEST_PARAMETERS or not all(family.is_generative for family in model.families.values()):
        return bool(log_n_patterns > np.log(n_parameters))
    if log_n_patterns > np.log(_MAX_RANK_TEST_PATTERNS_PER_PARAMETER * n_parameters):
        return True
    return _has_full_rank_scores(problem)


def _has_full_rank_scores(problem: EMProblem) -> bool:
    rng = make_rng(0)
    model = problem.model
    units = rng.choice(np.flatnonzero(problem.table.unit_weights), 5 * model.n_parameters + 500)
    problem = problem.with_table(problem.table.take_units(units, np.ones(len(units))))
    template = model.to_unconstrained(model.make_pooled_parameters(1))
    parameters = model.from_unconstrained(map_arrays(lambda array: rng.uniform(0.3, 1, array.shape), template))
    simulated = problem.with_table(simulate_table(problem, parameters, rng))
    scores = ModelParameterization(simulated, parameters).compute_unit_scores()
    _, null_space = factorize_inverse_hessian(scores.T @ scores, _MIN_EIGENVALUE)
    return not null_space.size
