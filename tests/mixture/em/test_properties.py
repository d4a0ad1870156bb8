"""Theoretical properties of EM, checked on seeded random problems."""

import numpy as np
import pytest
from scipy.special import entr, logsumexp, softmax

import gapmix as gm
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.utils.arrays import index_arrays, map_arrays
from tests.helpers import (
    COVARIANCE_TYPES,
    assert_all_close,
    compute_reference_log_joint,
    make_mixed_table,
    make_problem,
    make_starts,
)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("prior_strength", [0.0, 3.0])
@pytest.mark.parametrize("mode", ["standard", "accelerated", "hard"])
def test_run_em_never_decreases_objective(covariance_type, prior_strength, mode):
    for seed in range(3):
        frame, types, _ = make_mixed_table(80, 0.3 * seed, seed, n_numeric=3, separation=0.5)
        frame = frame.with_columns(frame["x0"].round())  # Rounding activates the variance floor.
        problem = make_problem(frame, types, covariance_type, prior_strength, n_components=4, hard=mode == "hard")
        result = run_em(problem, make_starts(problem, 6, seed), StoppingCriteria(40, 0.0, mode == "accelerated"))
        history = np.stack(result.objective_history)
        assert history.shape == (6, 40)
        assert np.diff(history).min() > -1e-6
        np.testing.assert_allclose(history[:, -1], problem.run_e_step(result.parameters).objective)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("missing_rate", [0.0, 0.2])
def test_run_em_step_increases_tight_lower_bound(covariance_type, missing_rate):
    frame, types, _ = make_mixed_table(100, missing_rate, separation=0.7)
    problem = make_problem(frame, types, covariance_type, prior_strength=0)
    batch = make_starts(problem, 1)
    for _ in range(4):
        next_batch, result = problem.run_em_step(batch)
        log_joint = compute_reference_log_joint(problem, batch)
        next_log_joint = compute_reference_log_joint(problem, next_batch)
        posterior = softmax(log_joint, axis=1)
        entropy = entr(posterior).sum()
        q_value, next_q_value = (posterior * log_joint).sum(), (posterior * next_log_joint).sum()
        log_likelihood = result.log_likelihood[0] + problem.log_constant
        next_log_likelihood = logsumexp(next_log_joint, axis=1).sum()
        assert q_value + entropy == pytest.approx(log_likelihood, abs=1e-8)
        assert next_q_value + entropy <= next_log_likelihood + 1e-8
        assert next_log_likelihood - log_likelihood >= next_q_value - q_value - 1e-8
        assert next_q_value >= q_value - 1e-8
        batch = next_batch


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_run_em_converges_to_local_posterior_mode(covariance_type):
    problem = make_problem(*make_mixed_table(150)[:2], covariance_type, prior_strength=5.0)
    result = run_em(problem, make_starts(problem, 1), StoppingCriteria(3000, 1e-14))
    rng = np.random.default_rng(0)
    for name, submodel in problem.model.submodels.items():
        coordinates = submodel.to_unconstrained(result.parameters[name])
        is_spherical = covariance_type == "spherical" and name == "numbers"  # All columns need the same perturbation.
        directions = [
            np.where(array != 0, rng.normal(size=(*array.shape[:-1], 1) if is_spherical else array.shape), 0.0)
            for array in coordinates
        ]
        for step in (1e-4, -1e-4):
            point = tuple(array + step * direction for array, direction in zip(coordinates, directions, strict=True))
            perturbed = result.parameters | {name: submodel.from_unconstrained(point)}
            assert problem.run_e_step(perturbed).objective < result.objective + 1e-9


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_run_e_step_is_additive_over_chunks(covariance_type):
    problem = make_problem(*make_mixed_table(9000)[:2], covariance_type)
    batch = make_starts(problem, 2)
    row_subsets = np.split(np.random.default_rng(0).permutation(9000), [1, 14, 5000])
    results = [problem.with_table(problem.table.take_units(rows)).run_e_step(batch)[1:] for rows in row_subsets]
    assert_all_close(map_arrays(lambda *arrays: sum(arrays), *results), problem.run_e_step(batch)[1:], 1e-8)


def test_run_em_keeps_batched_starts_independent():
    problem = make_problem(*make_mixed_table()[:2])
    batch, stopping = make_starts(problem, 5), StoppingCriteria(200, 1e-8)
    batched_result = run_em(problem, batch, stopping)
    for start in range(5):
        selection = slice(start, start + 1)
        single_result = run_em(problem, index_arrays(batch, selection), stopping)
        assert_all_close(single_result.parameters, index_arrays(batched_result.parameters, selection), 1e-6)


@pytest.mark.filterwarnings("ignore:.*treated as row counts:gapmix.GapmixWarning")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_with_integer_weights_equals_repeated_rows(covariance_type):
    frame, _, classes = make_mixed_table(200)
    rng = np.random.default_rng(0)
    frame = frame.with_columns(
        money=rng.lognormal(classes, 1.5), gain=rng.exponential(size=200) * (rng.random(200) < 0.5)
    )
    weights = rng.integers(4, size=200)
    rows = np.repeat(np.arange(200), weights)
    params = {"covariance_type": covariance_type, "column_types": {"n0": "count"}, "max_iter": 12, "tol": 0}
    weighted = gm.Mixture(init=classes, **params).fit(frame, sample_weight=weights)
    repeated = gm.Mixture(init=classes[rows], **params).fit(frame[rows])
    assert {"skewed", "heaped", "count", "numeric", "categorical"} <= set(weighted.schema_.types.values())
    assert weighted.log_likelihood_ == pytest.approx(repeated.log_likelihood_, abs=1e-7)
    assert weighted.bic(frame, weights) == pytest.approx(repeated.bic(frame[rows]), abs=1e-6)
    np.testing.assert_allclose(weighted.predict_proba(frame), repeated.predict_proba(frame), atol=1e-7)


def test_deduplicate_rows_preserves_e_step():
    cells = np.random.default_rng(0).integers(3, size=(5000, 2)).repeat(25, axis=1)
    problem = make_problem(cells, "categorical")
    deduplicated, batch = problem.with_table(problem.table.deduplicate_rows()), make_starts(problem)
    assert deduplicated.table.n_rows == 9
    assert_all_close(deduplicated.run_e_step(batch), problem.run_e_step(batch))


def test_run_em_acceleration_halves_iterations_on_overlapping_classes():
    problem = make_problem(*make_mixed_table(2000, 0.4, separation=0.3)[:2], "diag", n_components=4)
    batch = make_starts(problem, 6)
    accelerated = run_em(problem, batch, StoppingCriteria(5000, 1e-10, accelerate=True))
    standard = run_em(problem, batch, StoppingCriteria(5000, 1e-10, accelerate=False))
    assert np.median(accelerated.n_iter) < np.median(standard.n_iter) / 2
