"""A small configuration of every estimator, with uniform functions to fit it and to compute its outputs."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier, is_regressor

import gapmix as gm

ESTIMATORS = [
    gm.Mixture(2, covariance_type="full", n_init=3, random_state=0),
    gm.Mixture(2, covariance_type="diag", n_init=3, random_state=0),
    gm.JointModel(2, random_state=0),
    gm.JointModel(2, n_components=4, prior_strength=0.5, random_state=0),
    gm.Imputer(random_state=0),
    gm.NaiveBayes(),
    gm.MixtureClassifier(2, covariance_type="full", n_init=1, random_state=0),
    gm.TabularClassifier(),
    gm.KMeans(2, random_state=0),
    gm.SoftmaxRegression(),
    gm.NeuralNetClassifier(10, max_iter=15, random_state=0),
    gm.DecisionTreeClassifier(random_state=0),
    gm.DecisionTreeRegressor(random_state=0),
    gm.RandomForestClassifier(10, random_state=0),
    gm.RandomForestRegressor(10, random_state=0),
    gm.GradientBoostingClassifier(30, random_state=0),
    gm.GradientBoostingRegressor(30, random_state=0),
    gm.AutoClassifier(["shallow-boosting", "naive-bayes"]),
    gm.AutoRegressor("shallow-boosting"),
]
# The neural network above stops after 15 epochs, to keep the tests fast.
ignore_epoch_limit = pytest.mark.filterwarnings("ignore:The loss was still decreasing:gapmix.GapmixWarning")


def format_estimator_id(estimator):
    return type(estimator).__name__ + "-" + str(getattr(estimator, "covariance_type", getattr(estimator, "method", "")))


def fit_clone(estimator, X, y, sample_weight=None, **params):
    if is_regressor(estimator):
        y = np.asarray(y, dtype=float)
    elif not is_classifier(estimator):
        y = None
    return clone(estimator).set_params(**params).fit(X, y, sample_weight=sample_weight)


def can_impute(model):
    return hasattr(model, "impute") or isinstance(model, gm.Imputer)


def compute_outputs(model, X):
    """Return the model's main output for `X` as a float matrix with one row per input row."""
    for method in ("predict_proba", "predict", "score_samples"):
        if hasattr(model, method):
            result = np.asarray(getattr(model, method)(X), dtype=float)
            return result.reshape(len(result), -1)
    cells = model.transform(X)
    cells = cells[list(model.schema_.names)] if hasattr(cells, "iloc") else cells
    cells = np.asarray(cells.to_pandas() if hasattr(cells, "to_pandas") else cells, dtype=object)
    return cells[:, [column.type in ("numeric", "discrete") for column in model.schema_.columns]].astype(float)
