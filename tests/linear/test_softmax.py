"""Softmax regression, compared with finite differences, scikit-learn and statsmodels."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.special import log_softmax
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import gapmix as gm
from gapmix.linear import preconditioning
from gapmix.linear.design import PADDING_INPUT
from gapmix.linear.loss import compute_softmax_loss
from gapmix.linear.objective import SoftmaxObjective
from tests.helpers import make_mixed_table
from tests.linear.references import build_design, compute_finite_differences


def encode_with_pandas(frame):
    """Return the mean-imputed numeric columns, their missing indicators, and the one-hot categorical columns."""
    table = frame.to_pandas()
    numeric = table.select_dtypes("number")
    blocks = [
        numeric.fillna(numeric.mean()),
        numeric.isna().loc[:, numeric.isna().any()],
        *(pd.get_dummies(table[name]) for name in table.columns.drop(numeric.columns)),
    ]
    return np.hstack(blocks).astype(float)


@pytest.mark.parametrize("n_classes", [3, 19])
def test_softmax_objective_derivatives_match_finite_differences(n_classes):
    rng = np.random.default_rng(0)
    design = build_design(make_mixed_table(50, n_numeric=1)[0][:, :3])
    targets, weights = rng.integers(n_classes, size=50), rng.random(50)
    penalties = np.append(rng.random(design.n_inputs - 2), [0, 0])
    objective = SoftmaxObjective.from_arrays(design, targets, weights, n_classes, penalties)
    point = rng.normal(size=(design.n_inputs, n_classes))
    point[PADDING_INPUT] = 0
    is_free = np.ones(design.n_inputs, dtype=bool)
    is_free[PADDING_INPUT] = False
    expected_gradient = compute_finite_differences(lambda x: objective(x)[0], point).reshape(point.shape)
    np.testing.assert_allclose(objective(point)[1][is_free], expected_gradient[is_free], atol=1e-6)
    expected_hessian = compute_finite_differences(lambda x: objective(x.T)[1].T.ravel(), point.T)
    free_block = np.ix_(np.tile(is_free, n_classes), np.tile(is_free, n_classes))
    np.testing.assert_allclose(objective.compute_hessian(point)[free_block], expected_hessian[free_block], atol=1e-6)


def test_compute_softmax_loss_is_stable_for_extreme_logits():
    logits = np.array([[1e300, -1e300, 0], [-1e5, -1e5 + 1, -2e5]])
    expected = -log_softmax(logits[1])[2]
    assert compute_softmax_loss(logits, np.array([0, 2]), np.ones(2)) == pytest.approx(expected)
    np.testing.assert_allclose(logits, [[0, 0, 0], [1 / (1 + np.e), np.e / (1 + np.e), -1]])


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("preconditioner", ["exact", "block", "diagonal"])
def test_softmax_regression_matches_scikit_learn(n_classes, preconditioner, monkeypatch):
    monkeypatch.setattr(preconditioning, "is_exact_hessian_cheap", lambda _: preconditioner == "exact")
    monkeypatch.setattr(preconditioning, "_MAX_BLOCK_INPUTS", 0 if preconditioner == "diagonal" else 2000)
    frame, _, y = make_mixed_table(400, separation=0.5)
    frame = frame.with_columns(pl.col("x0") * 1e4 + 5e4, pl.col("x1") / 100)
    dense = encode_with_pandas(frame)
    model = gm.SoftmaxRegression(0.5, tol=1e-7).fit(frame, y % n_classes)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=1000)
    expected.fit(dense, y % n_classes, np.full(400, 2.0))
    np.testing.assert_allclose(model.predict_proba(frame), expected.predict_proba(dense), atol=1e-5)
    np.testing.assert_allclose(model.input_coef_, expected.coef_, atol=1e-4)
    np.testing.assert_allclose(
        model.decision_function(frame).reshape(400, -1), dense @ model.input_coef_.T + model.intercept_, atol=1e-9
    )
    weights = np.random.default_rng(0).random(400)
    model.fit(frame, y, weights)
    assert model.log_likelihood_ == pytest.approx(weights @ model.predict_log_proba(frame)[np.arange(400), y])


@pytest.mark.parametrize("missing_rate", [0.0, 0.01])
def test_softmax_regression_agrees_on_sparse_and_dense_input(missing_rate):
    rng = np.random.default_rng(0)
    shape = (300, 70)
    is_missing = rng.random(shape) < missing_rate
    X = np.where(is_missing, np.nan, rng.exponential(size=shape) * (rng.random(shape) < 0.1))
    y, dense = rng.integers(3, size=300), encode_with_pandas(pl.DataFrame(X))
    expected = LogisticRegression(tol=1e-10, max_iter=1000).fit(dense, y).predict_proba(dense)
    for table in (X, sparse.csr_array(X)):
        model = gm.SoftmaxRegression(tol=1e-7).fit(table, y)
        np.testing.assert_allclose(model.predict_proba(table), expected, atol=1e-5)


def test_coefficient_table_matches_statsmodels_on_complete_rows(reference, data_directory):
    case = reference["multinomial_logit"]["election"]
    table = gm.read_table(data_directory / case["file"])
    model = gm.SoftmaxRegression(0).fit(table[case["columns"]], table[case["target"]])
    with pytest.warns(gm.GapmixWarning, match=rf"{table['VOTE3'].count() - case['n']} rows.*multiple_impute"):
        coefficients = model.coefficient_table()
    np.testing.assert_allclose(coefficients["coefficient"], np.ravel(case["coef"]), rtol=1e-6)
    np.testing.assert_allclose(coefficients["std_error"], np.ravel(case["standard_errors"]), rtol=1e-6)
    complete = table[[*case["columns"], case["target"]]].drop_nulls()
    assert model.fit(complete[:, :3], complete[:, 3]).log_likelihood_ == pytest.approx(case["loglik"], abs=1e-7)


def test_coefficient_table_gives_contingency_table_odds_ratios_for_chosen_references():
    counts = {("a", "u"): 30, ("a", "v"): 10, ("a", "w"): 7, ("b", "u"): 12, ("b", "v"): 25, ("b", "w"): 9}
    table = pl.DataFrame(list(counts), schema=["x", "y"], orient="row")
    model = gm.SoftmaxRegression(0).fit(table["x",], table["y"], list(counts.values()))
    row = model.coefficient_table("v", {"x": "b"}).filter(pl.col("class") == "u", level="a")
    assert row["odds_ratio"].item() == pytest.approx(30 * 25 / (10 * 12))
    assert row["std_error"].item() == pytest.approx(np.sqrt(1 / 30 + 1 / 25 + 1 / 10 + 1 / 12))
    assert "odds_ratio" in str(model.summary())


def test_softmax_regression_converges_on_badly_scaled_nearly_separable_data():
    X, y = load_breast_cancer(return_X_y=True)
    X = X[:, :22]
    standardized = (X - X.mean(axis=0)) / X.std(axis=0)
    unpenalized = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=500)
    unpenalized.fit(standardized, y, np.full(len(y), 1e12))
    expected = -np.logaddexp(0, (1 - 2 * y) * unpenalized.decision_function(standardized)).sum()
    model = gm.SoftmaxRegression(0).fit(X, y)
    assert model.notes_ == []
    assert model.log_likelihood_ == pytest.approx(expected, abs=1e-6)


def test_coefficient_table_flags_separation_and_collinearity():
    rng = np.random.default_rng(0)
    X = pl.DataFrame({"x": rng.normal(size=200), "c": ["rare"] * 5 + ["a", "b", "b"] * 65})
    y = rng.integers(2, size=200)
    y[:5] = 1
    with pytest.warns(gm.GapmixWarning, match="separation"):
        table = gm.SoftmaxRegression(0).fit(X, y).coefficient_table()
    assert table["separated"].to_list() == table["std_error"].is_nan().to_list() == [False, False, False, True]
    with pytest.warns(gm.GapmixWarning, match="separation"):
        gm.SoftmaxRegression(0).fit(*load_breast_cancer(return_X_y=True))
    collinear = gm.SoftmaxRegression(0).fit(X["x",].with_columns(z=2 * pl.col("x"), w=rng.normal(size=200)), y)
    assert collinear.coefficient_table()["std_error"].is_nan().to_list() == [False, True, True, False]


def test_partial_fit_approaches_the_optimum_and_accepts_new_levels():
    frame, _, y = make_mixed_table(6000, separation=0.5)

    def compute_log_loss(model):
        return -model.predict_log_proba(frame)[np.arange(6000), y].mean()

    online = gm.SoftmaxRegression().partial_fit(frame[:200].with_columns(c2=pl.lit("b")), np.minimum(y[:200], 1))
    for _ in range(3):
        for start in range(0, 6000, 500):
            online.partial_fit(frame[start : start + 500], y[start : start + 500])
    assert compute_log_loss(online) < compute_log_loss(gm.SoftmaxRegression().fit(frame, y)) + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("model_class", [gm.SoftmaxRegression, gm.NeuralNetClassifier])
def test_softmax_classifiers_fit_several_targets_with_missing_labels(model_class):
    X = np.random.default_rng(0).normal(size=(900, 3))
    true_labels = pd.DataFrame({"size": np.array(["s", "m", "l"])[X.argmax(axis=1)], "up": X[:, 0] > 0})
    y = true_labels.mask(np.random.default_rng(1).random(true_labels.shape) < 0.4)
    model = model_class(random_state=0).fit(X, y)
    assert (model.predict(X) == true_labels).mean().min() > 0.95
    assert [probabilities.shape for probabilities in model.predict_proba(X)] == [(900, 3), (900, 2)]
    assert model.score(X, y) > 0.93
    assert ((model_class(random_state=0).fit(X, X > 0).predict_proba(X) > 0.5) == (X > 0)).mean() > 0.97
    if model_class is gm.SoftmaxRegression:
        is_labeled = y["size"].notna()
        expected = model_class().fit(X[is_labeled], y["size"][is_labeled]).predict_proba(X)
        np.testing.assert_allclose(model.predict_proba(X)[0], expected, atol=1e-6)


def test_softmax_classifiers_exceed_85_percent_accuracy_on_raw_adult_data(data_directory):
    train, test = gm.read_table(data_directory / "adult.csv.gz").partition_by("split", include_key=False)
    for model in (gm.SoftmaxRegression(), gm.NeuralNetClassifier(random_state=0)):
        assert model.fit(train.drop("income"), train["income"]).score(test.drop("income"), test["income"]) >= 0.85


@pytest.mark.parametrize("offset", [0.0, 1e13])
def test_predict_proba_agrees_on_arrays_and_frames_with_new_missing_values(offset):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 4)) + offset
    model = gm.SoftmaxRegression().fit(X, X[:, 0] + rng.normal(size=len(X)) > offset)
    X[-5:, 0] = np.nan
    np.testing.assert_allclose(model.predict_proba(X), model.predict_proba(pd.DataFrame(X)), atol=1e-10)
    X[7, 2] = np.inf
    with pytest.raises(gm.InputError, match=r"Column 2 .*infinity"):
        model.predict(X)
