"""Replayed iterations and the batched E-step give the same results as the ordinary EM step."""

from dataclasses import replace

import numba
import numpy as np
import polars as pl
import pytest

import gapmix as gm
from gapmix.jit import replay
from gapmix.jit.simd import replay_calls
from gapmix.mixture.em import driver, passes
from gapmix.mixture.em.driver import EMDriver, StoppingCriteria
from gapmix.mixture.families.registry import GAUSSIAN_FAMILIES
from tests.helpers import assert_all_close, make_mixed_table, make_problem, make_starts

CATEGORICAL_COLUMNS = ["c0", "c1", "c2", "c3"]

requires_replay = pytest.mark.skipif(not replay.is_replay_supported(), reason="replay is off for this Numba version")


def assert_replay_matches_ordinary_steps(monkeypatch, problem, n_starts, stopping):
    starts = make_starts(problem, n_starts)
    replaying_driver = EMDriver(problem, starts)
    replaying_driver.run_starts(make_starts(problem, n_starts, seed=1), stopping)  # the next run reuses its recordings
    actual = replaying_driver.run_starts(starts, stopping)
    assert any(replaying_driver._idle_recordings.values())
    monkeypatch.setattr(driver, "_MIN_REPLAYED_ITERATIONS", np.inf)
    monkeypatch.setattr(passes, "_MIN_BATCHED_STARTS", np.inf)
    expected = EMDriver(problem, starts).run_starts(starts, stopping)
    assert actual.n_iter.tolist() == expected.n_iter.tolist()
    for field in ("parameters", "objective", "log_likelihood", "sizes", "degenerate_gain"):
        assert_all_close(getattr(actual, field), getattr(expected, field), 1e-6)
    np.testing.assert_allclose(
        np.concatenate(actual.objective_history), np.concatenate(expected.objective_history), rtol=1e-8
    )


@requires_replay
@pytest.mark.parametrize("covariance_type", GAUSSIAN_FAMILIES)
@pytest.mark.parametrize(
    ("missing_rate", "prior_strength", "hard", "categorical_columns"),
    [(0.0, 1.0, False, []), (0.2, 0.5, False, CATEGORICAL_COLUMNS), (0.1, 0.0, True, CATEGORICAL_COLUMNS)],
)
def test_replay_matches_ordinary_steps(
    monkeypatch, covariance_type, missing_rate, prior_strength, hard, categorical_columns
):
    frame, types, _ = make_mixed_table(150, missing_rate, n_numeric=3)
    frame = frame.select("x0", "x1", (pl.col("x2") / 3).exp().round(1), *categorical_columns)
    types = {name: types[name] for name in frame.columns} | {"x2": "skewed"}
    problem = make_problem(frame, types, covariance_type, prior_strength, hard=hard)
    assert_replay_matches_ordinary_steps(monkeypatch, problem, 7, StoppingCriteria(14, 1e-5))


@requires_replay
def test_replay_falls_back_to_python_for_a_covariance_below_its_floor(monkeypatch):
    frame = make_mixed_table(80, 0.0, n_numeric=2)[0].select("x0", "x1", duplicate=pl.col("x0"))
    problem = make_problem(frame, "numeric", prior_strength=0.0)
    assert_replay_matches_ordinary_steps(monkeypatch, problem, 4, StoppingCriteria(8, 0.0, accelerate=False))


@requires_replay
@pytest.mark.parametrize(("n_components", "n_starts", "prior_strength"), [(2, 3, 0.0), (3, 21, 1.0), (9, 8, 2.0)])
def test_batched_e_step_matches_ordinary_steps(monkeypatch, n_components, n_starts, prior_strength):
    frame = make_mixed_table(700)[0][CATEGORICAL_COLUMNS]
    weights = np.random.default_rng(0).integers(3, size=700).astype(float)
    problem = make_problem(
        frame, "categorical", prior_strength=prior_strength, n_components=n_components, weights=weights
    )
    assert problem.model.supports_batched_e_step
    assert_replay_matches_ordinary_steps(monkeypatch, problem, n_starts, StoppingCriteria(11, 1e-5))


def test_batched_e_step_falls_back_to_logarithms_on_underflow():
    problem = make_problem(make_mixed_table(50, 0.0)[0][CATEGORICAL_COLUMNS], "categorical", n_components=2)
    parameters = problem.model.make_pooled_parameters(8)
    parameters["levels"].probabilities[:] = 1e-100
    expected = 50 * 4 * np.log(1e-100)
    np.testing.assert_allclose(problem.run_e_step(parameters).log_likelihood, expected)
    assert replace(problem, hard=True).run_e_step(parameters).log_likelihood[0] < expected


@requires_replay
def test_call_graph_repeats_its_operations_on_new_values():
    run_calls = numba.njit(lambda calls: replay_calls(calls))
    first, second = np.empty((2, 3, 4)), np.empty(4)
    with replay.record_calls() as graph:
        maxima = replay.maximum(replay.add(first, second), replay.sqrt(replay.multiply(first, first[:, :1])))
        sums = replay.sum_rows(replay.copy_into(replay.log(maxima)[0].T, replay.allocate_zeros((4, 3))), np.arange(3.0))
    for seed in range(2):
        first[:], second[:] = np.random.default_rng(seed).random((2, 3, 4)), [0, -1, seed, 2]
        assert not run_calls(graph.to_call_table())
        expected = np.log(np.maximum(first + second, np.sqrt(first * first[:, :1])))[0].T @ np.arange(3.0)
        np.testing.assert_allclose(sums, expected)


@pytest.mark.filterwarnings("ignore:EM had not converged:gapmix.GapmixWarning")
def test_em_driver_is_bit_identical_for_any_thread_count():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((150, 4)) < 0.2, np.nan, rng.normal(0, 1.2, (150, 4)).round())
    settings = {"covariance_type": "full", "column_types": "numeric", "prior_strength": 0, "n_init": 60, "max_iter": 30}
    models = [gm.Mixture(3, **settings, random_state=0, n_jobs=n_jobs).fit(X) for n_jobs in (1, 2, 3)]
    assert len({model.starts_["objective"].to_numpy().tobytes() for model in models}) == 1
