"""`Mixture`: agreement with scikit-learn, the search, the fitted attributes and parameter validation."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline

import gapmix as gm
from gapmix.data.adapters.factory import open_table
from tests.helpers import COVARIANCE_TYPES, make_mixed_table
from tests.mixture.tables import make_three_classes


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_mixture_unaccelerated_steps_match_scikit_learn(covariance_type):
    X = make_mixed_table(400, 0.0, separation=0.8)[0][:, :5].to_numpy()
    start = gm.Mixture(3, covariance_type=covariance_type, n_init=1, max_iter=1, tol=0, random_state=0).fit(X)
    has_matrices = covariance_type in ("full", "tied")
    precisions = np.linalg.inv(start.covariances_) if has_matrices else 1 / start.covariances_
    expected = GaussianMixture(3, covariance_type=covariance_type, reg_covar=0, max_iter=7, tol=0)
    expected.set_params(weights_init=start.weights_, means_init=start.means_, precisions_init=precisions).fit(X)
    model = clone(gm.Mixture(init=start, prior_strength=0, max_iter=7, tol=0, accelerate=False)).fit(X)
    order = np.argsort(-expected.weights_)
    expected_covariances = expected.covariances_ if covariance_type == "tied" else expected.covariances_[order]
    assert model.n_iter_ == len(model.history_) == 7
    np.testing.assert_allclose(model.covariances_, expected_covariances)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X)[:, order], atol=1e-10)
    np.testing.assert_allclose(model.score_samples(X), expected.score_samples(X))
    np.testing.assert_allclose(
        [model.bic(X), model.aic(X), model.score(X)], [expected.bic(X), expected.aic(X), expected.score(X)]
    )
    assert model.log_likelihood_ == pytest.approx(model.history_[-1]) == expected.score(X) * 400


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_mixture_selects_the_true_component_count_and_covariance_type(covariance_type):
    rng = np.random.default_rng(0)
    factors = {
        "full": rng.normal(size=(3, 3, 3)),
        "tied": [rng.normal(size=(3, 3))] * 3,
        "diag": [np.diag(scales) for scales in ([1, 3, 0.5], [3, 0.5, 1], [0.5, 1, 2])],
        "tied_diag": [np.diag([1, 3, 0.5])] * 3,
        "spherical": [np.eye(3) * scale for scale in (0.5, 1, 2)],
    }[covariance_type]
    X = np.vstack([rng.normal(size=(200, 3)) @ factors[k] + 12 * np.eye(3)[k] for k in range(3)])
    model = gm.Mixture(random_state=0).fit(X)
    assert (model.n_components_, model.covariance_type_) == (3, covariance_type)
    assert model.candidates_["bic"].min() == pytest.approx(model.bic(X))


def test_mixture_warns_when_the_largest_component_count_is_selected(penguins):
    with pytest.warns(gm.GapmixWarning, match="largest n_components tried, 2"):
        model = gm.Mixture([1, 2], random_state=0).fit(penguins)
    assert "largest n_components" in str(model.summary())


@pytest.mark.slow
def test_mixture_recovers_25_separated_clusters():
    rng = np.random.default_rng(0)
    labels = rng.choice(25, 5000, p=rng.dirichlet(np.full(25, 3.0)))
    X = np.stack([labels // 5, labels % 5], axis=1) * 9.0 + rng.normal(size=(5000, 2))
    assert adjusted_rand_score(labels, gm.Mixture(25, covariance_type="diag", random_state=0).fit_predict(X)) > 0.995


@pytest.mark.slow
def test_mixture_converges_on_all_rows_after_searching_a_subsample():
    frame, types, labels = make_mixed_table(40_000, 0.1)
    model = gm.Mixture(3, covariance_type="tied", column_types=types, random_state=0).fit(frame[np.argsort(labels)])
    expected = gm.Mixture(init=labels, covariance_type="tied", column_types=types).fit(frame)
    assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-3)
    assert np.diff(model.history_).min() > -1e-6


def test_mixture_orders_components_independently_of_the_seed(penguins):
    first, second = (gm.Mixture(3, covariance_type="full", random_state=seed).fit(penguins) for seed in (1, 2))
    assert (np.diff(first.weights_) <= 0).all()
    assert first.predict(penguins).tolist() == second.predict(penguins).tolist()


def test_starts_frame_lists_every_start_best_first(penguins):
    model = gm.Mixture(4, covariance_type="diag", n_init=30, random_state=0).fit(penguins)
    starts = model.starts_
    assert starts["method"].value_counts()["count"].to_list() == [10, 10, 10]
    assert starts["log_likelihood"][0] == model.log_likelihood_
    assert starts["reached_best"].sum() == (starts["objective"] > starts["objective"][0] - 1e-3).sum() < 30
    assert f"{starts['reached_best'].sum()} of 30 starts" in str(model.summary())


def test_get_fit_record_rebuilds_the_training_problem(penguins):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(penguins))
    model = gm.Mixture(2, covariance_type="diag", n_init=3, random_state=0).fit(penguins, sample_weight=weights)
    record = model.get_fit_record()
    problem = record.make_problem(record.encoder.encode_table(open_table(penguins), weights))
    log_likelihood = problem.run_e_step(record.mixture.parameters).log_likelihood[0] + problem.log_constant
    assert log_likelihood == pytest.approx(model.log_likelihood_)
    assert record.bic == pytest.approx(model.bic(penguins, weights))
    assert (record.has_sampling_weights, record.is_weighted, record.start_counts.n_starts) == (True, True, 3)
    with pytest.raises(NotFittedError):
        gm.Mixture().get_fit_record()


def test_hard_em_converges_to_the_means_of_its_assigned_rows():
    X = make_mixed_table(300, 0.0, separation=1.0)[0][:, :5].to_numpy()
    model = gm.Mixture(3, covariance_type="diag", hard=True, prior_strength=0, random_state=0).fit(X)
    labels = model.predict(X)
    np.testing.assert_allclose(model.means_, [X[labels == k].mean(axis=0) for k in range(3)])
    np.testing.assert_allclose(model.weights_, np.bincount(labels) / 300)
    assert model.log_likelihood_ == pytest.approx(model.score_samples(X).sum())


def test_mixture_of_one_component_has_the_level_frequencies(penguins):
    table = penguins.select("island", "sex", "year")
    parameters = gm.Mixture(1).fit(table).summary().to_frame()
    assert parameters.columns == ["component", "column", "parameter", "level", "value"]
    assert parameters.filter(column="sex", level="male")["value"].item() == pytest.approx(168 / 333)


def test_transform_passes_class_probabilities_to_a_pipeline():
    X, labels = make_three_classes()
    pipeline = make_pipeline(gm.Mixture(3, random_state=0), LogisticRegression()).set_output(transform="pandas")
    assert pipeline.fit(X, labels).score(X, labels) > 0.95
    probabilities = pipeline[0].transform(X)
    assert list(probabilities) == ["class_0", "class_1", "class_2"]
    np.testing.assert_array_equal(probabilities, pipeline[0].predict_proba(X))


def test_mixture_warns_when_em_has_not_converged(penguins):
    with pytest.warns(gm.GapmixWarning, match="not converged"):
        assert not gm.Mixture(4, max_iter=2, n_init=1, random_state=0).fit(penguins).converged_


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_components": 0}, {"n_components": 2.5}, {"n_components": []}, {"n_components": "3"},
        {"covariance_type": "diagonal"}, {"prior_strength": -1}, {"n_init": 0}, {"max_iter": 0}, {"tol": np.nan},
        {"init": "kmeans"}, {"init": [0, 1]}, {"n_jobs": 0}, {"random_state": -1}, {"verbose": "yes"},
        {"column_types": ["numeric"]}, {"hard": "yes"},
    ],
    ids=str,
)  # fmt: skip
def test_mixture_error_names_the_invalid_parameter(penguins, parameters):
    with pytest.raises(gm.InputError, match=next(iter(parameters))):
        gm.Mixture(**parameters).fit(penguins)
