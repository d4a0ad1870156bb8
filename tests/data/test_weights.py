"""A frequency table must give the same results as its expanded rows."""

import numpy as np
import polars as pl
import pytest

import gapmix as gm
from gapmix.data.adapters.factory import open_table
from gapmix.data.weights import expand_frequency_table

# y is nearly a XOR b, so a pattern that is held out entirely cannot be predicted from the others.
PATTERNS = pl.DataFrame({"a": list("ppppqqqq"), "b": list("uuvvuuvv"), "y": ["no", "yes"] * 4})
COUNTS = np.array([380, 20, 10, 190, 10, 190, 190, 10])
X, Y = PATTERNS.drop("y"), PATTERNS["y"]


@pytest.mark.parametrize("factor", [1, 1000])
def test_joint_model_uses_the_total_count_as_sample_size(factor):
    model = gm.JointModel(random_state=0).fit(PATTERNS, sample_weight=COUNTS * factor)
    assert float(model.probability("y = 'yes'", given="a = 'p' and b = 'v'")) == pytest.approx(0.95, abs=0.04)
    assert model.n_samples_ == pytest.approx(1000 * factor)


def test_mixture_classifier_uses_the_total_count_as_sample_size():
    model = gm.MixtureClassifier(random_state=0).fit(X, Y, COUNTS)
    assert model.score(X, Y, COUNTS) == pytest.approx(0.95)


def test_random_forest_bootstraps_observations_of_a_frequency_table():
    forest = gm.RandomForestClassifier(oob_score=True, random_state=0).fit(X, Y, COUNTS)
    assert forest.oob_score_ == pytest.approx(0.95)
    assert forest.oob_decision_function_.shape == (8, 2)


def test_decision_tree_prunes_on_observations_of_a_frequency_table():
    for seed in range(5):
        tree = gm.DecisionTreeClassifier(prune=True, random_state=seed).fit(X, Y, COUNTS)
        assert tree.score(X, Y, COUNTS) == pytest.approx(0.95)


def test_evaluate_holds_out_observations_of_a_frequency_table():
    score = gm.analysis.evaluate(gm.DecisionTreeClassifier(), X, Y, COUNTS.astype(float)).scores["accuracy"]
    assert (score.value, score.baseline) == pytest.approx((0.95, 0.59))
    assert score.high - score.low == pytest.approx(1.25 * 3.92 * (0.95 * 0.05 / 1000) ** 0.5, rel=0.15)


def test_ensembles_validate_on_observations_of_a_frequency_table():
    for model in (gm.AutoClassifier(), gm.GradientBoostingClassifier(random_state=0)):
        assert model.fit(X, Y, COUNTS).predict_proba(X)[0, 0] == pytest.approx(0.95, abs=0.02)


def test_imputer_validates_on_observations_of_a_frequency_table():
    assert gm.Imputer(random_state=0).fit(PATTERNS, sample_weight=COUNTS).errors_["error"].max() < 0.2


@pytest.mark.parametrize("params", [{"min_samples_leaf": 250}, {"min_samples_leaf": 0.25}, {"min_samples_split": 0.5}])
def test_decision_tree_size_limits_count_observations(params):
    rows = PATTERNS[np.arange(8).repeat(COUNTS)]
    tree = gm.DecisionTreeClassifier(random_state=0, **params)
    assert tree.fit(X, Y, COUNTS).rules() == tree.fit(rows.drop("y"), rows["y"]).rules()


@pytest.mark.parametrize(
    "make_noise",
    [
        lambda rng: rng.normal(size=(900, 3)),
        lambda rng: rng.normal(size=(900, 1)),
        lambda rng: rng.integers(5, size=(900, 4)),
    ],
    ids=["three numeric columns", "one numeric column", "ratings"],
)
def test_expand_frequency_table_rejects_integer_survey_weights(make_noise):
    rng = np.random.default_rng(0)
    noise = make_noise(rng)
    labels, weights = rng.integers(2, size=900), rng.integers(1, 30, 900)
    assert expand_frequency_table(open_table(noise), weights.astype(float), labels) is None
    assert gm.RandomForestClassifier(oob_score=True, random_state=0).fit(noise, labels, weights).oob_score_ < 0.6
