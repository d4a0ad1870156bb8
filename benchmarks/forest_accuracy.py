"""Accuracy of random forests against scikit-learn's, with equal parameters and five seeds.

Usage: python -m benchmarks.forest_accuracy [mnist].
"""

import sys
import warnings

import numpy as np
from sklearn import ensemble
from sklearn.datasets import load_diabetes

import gapmix as gm
from benchmarks import datasets


def compare_forests(name, X, y, *, is_classification, n_train=None):
    """Print both libraries' mean test score. The training set is the first `n_train` rows, or a random two thirds."""
    codes = X if isinstance(X, np.ndarray) else datasets.encode_ordinal(X)
    y = np.asarray(y)
    class_name = "RandomForestClassifier" if is_classification else "RandomForestRegressor"
    criterion = "gini" if is_classification else "squared_error"
    scores = {gm: [], ensemble: []}
    for seed in range(5):
        order = np.arange(len(y)) if n_train else np.random.default_rng(seed).permutation(len(y))
        train, test = np.split(order, [n_train or len(y) * 2 // 3])
        for library, table in ((gm, X), (ensemble, codes)):
            model = getattr(library, class_name)(criterion=criterion, n_jobs=-1, random_state=seed)
            predicted = model.fit(table[train], y[train]).predict(table[test])
            if is_classification:
                scores[library].append(np.mean(predicted == y[test]))
            else:
                scores[library].append(np.sqrt(np.mean((predicted - y[test]) ** 2)))
    metric = "accuracy" if is_classification else "RMSE"
    print(f"{name}: {metric} {np.mean(scores[gm]):.4f}, scikit-learn {np.mean(scores[ensemble]):.4f}", flush=True)


def main():
    if "mnist" in sys.argv:
        X, y, X_test, y_test = datasets.load_mnist()
        compare_forests("MNIST", np.vstack([X, X_test]), np.append(y, y_test), is_classification=True, n_train=len(X))
    for name in ("letter_recognition.csv", "adult.csv.gz", "splice.csv", "titanic.csv"):
        compare_forests(name, *datasets.load_labeled_table(name), is_classification=True)
    compare_forests("diabetes", *load_diabetes(return_X_y=True), is_classification=False)
    titanic = datasets.load_labeled_table("titanic.csv")[0].drop_nulls("fare")
    compare_forests("Titanic fare", titanic.drop("fare"), titanic["fare"], is_classification=False)
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 2, (12_000, 4))
    y = X[:, 0] + 5 * np.log(X[:, 1]) + rng.normal(size=len(X))
    compare_forests("heavy tails", X, y, is_classification=False)
    y = 20 * (X[:, 0] > np.quantile(X[:, 0], 0.998)) + rng.normal(size=len(X))
    compare_forests("rare extremes", X, y, is_classification=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    main()
