"""Accuracy of the generative classifiers with all labels and with few. Usage: python -m benchmarks.semi_supervised."""

import warnings

import numpy as np
import polars as pl

import gapmix as gm
from benchmarks import datasets


def report_mnist():
    X, y, X_test, y_test = datasets.load_mnist()
    X, X_test = X > 127, X_test > 127
    print(f"MNIST, naive Bayes: {gm.NaiveBayes().fit(X, y).score(X_test, y_test):.2%}")
    model = gm.MixtureClassifier(30, random_state=0).fit(X, y)
    lower_half = np.where(np.arange(784) < 392, np.nan, X_test)
    print(f"MNIST, 30 components: {model.score(X_test, y_test):.2%}; top masked: {model.score(lower_half, y_test):.2%}")


def report_newsgroups():
    X, y, X_test, y_test = datasets.load_newsgroups()
    scores = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        labels = np.full(len(y), None)
        for group in np.unique(y):
            labels[rng.choice(np.flatnonzero(y == group), 15, replace=False)] = group
        models = (gm.NaiveBayes(unlabeled_weight=weight).fit(X, labels) for weight in (0, "auto"))
        scores.append([model.score(X_test, y_test) for model in models])
    supervised, default = np.mean(scores, axis=0)
    print(f"20 Newsgroups, 15 labels per class: {supervised:.1%} supervised, {default:.1%} by default")


def report_few_labels(name, estimator_class):
    """Print the accuracy on the unlabeled rows when 5% of the rows are labeled."""
    X, y = datasets.load_labeled_table(name)
    scores = []
    for seed in range(20):
        is_labeled = pl.Series(np.random.default_rng(seed).permutation(len(y)) < 0.05 * len(y))
        models = (
            estimator_class(unlabeled_weight=weight, random_state=seed).fit(X, y.set(~is_labeled, None))
            for weight in (0, "auto", 1)
        )
        scores.append([model.score(X, y.set(is_labeled, None)) for model in models])
    supervised, default, full_weight = np.mean(scores, axis=0)
    print(
        f"{name}, {estimator_class.__name__}: "
        f"{supervised:.1%} supervised, {default:.1%} by default, {full_weight:.1%} at weight 1"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    report_mnist()
    report_newsgroups()
    for estimator_class in (gm.NaiveBayes, gm.MixtureClassifier):
        for name in list(datasets.TARGETS)[:5]:
            report_few_labels(name, estimator_class)
