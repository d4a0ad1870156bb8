"""Tests of `class_weight` and of scikit-learn's meta-estimators, for every classifier."""

import numpy as np
import polars as pl
import pytest
import sklearn
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import permutation_importance
from sklearn.model_selection import TunedThresholdClassifierCV, cross_validate

import gapmix as gm
from tests.analysis.datasets import make_churn_data
from tests.estimator_cases import ESTIMATORS, format_estimator_id

CLASSIFIERS = [estimator for estimator in ESTIMATORS if is_classifier(estimator)]

# The neural network in ESTIMATORS has a small max_iter.
pytestmark = pytest.mark.filterwarnings("ignore:.*loss was still decreasing:gapmix.GapmixWarning")


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=format_estimator_id)
def test_class_weight_shifts_predictions_to_minority_class(estimator):
    X, y, _ = make_churn_data()
    unweighted = clone(estimator).set_params(class_weight=None).fit(X, y).predict(X)
    balanced = clone(estimator).set_params(class_weight="balanced").fit(X, y).predict(X)
    if not isinstance(estimator, gm.DecisionTreeClassifier | gm.RandomForestClassifier):  # their leaves are pure
        assert np.mean(balanced == "left") > 1.15 * np.mean(unweighted == "left")
    with pytest.raises(gm.InputError, match="lefft"):
        clone(estimator).set_params(class_weight={"lefft": 2}).fit(X, y)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=format_estimator_id)
def test_meta_estimators_accept_classifier_with_raw_table(estimator):
    X, y, _ = make_churn_data(300)
    for table in (X, pl.from_pandas(X)):
        assert CalibratedClassifierCV(estimator, cv=2).fit(table, y).score(table, y) > 0.75
    assert TunedThresholdClassifierCV(estimator, cv=2, thresholds=10).fit(X, y).best_score_ > 0.55
    model = clone(estimator).fit(X, y)
    assert permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean.argmax() == 0
    selector = SelectFromModel(estimator, max_features=2, threshold=-np.inf).set_output(transform="pandas")
    assert "calls" in selector.fit_transform(X, y)
    assert RFE(estimator, n_features_to_select=2).fit(X.assign(plan=X["plan"] == "plus"), y).support_[0]
    with sklearn.config_context(enable_metadata_routing=True):
        routed = clone(estimator).set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        weights = np.where(y == "left", 0.0, 1.5)
        assert cross_validate(routed, X, y, cv=2, params={"sample_weight": weights})["test_score"].min() > 0.99
