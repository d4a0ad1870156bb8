"""Loaders for the real tables in the directory that GAPMIX_DATA names."""

import numpy as np
from scipy import sparse

import gapmix as gm
from benchmarks.harness import get_data_path

TARGETS = {
    "penguins.csv": "species",
    "house_votes_84.csv": "Class",
    "splice.csv": "class",
    "titanic.csv": "survived",
    "letter_recognition.csv": "lettr",
    "adult.csv.gz": "income",
}


def load_labeled_table(name):
    """Return X and y of the file `name`."""
    table = gm.read_table(get_data_path(name)).drop("split", strict=False)
    return table.drop(TARGETS[name]), table[TARGETS[name]]


def load_mnist():
    """Return X_train, y_train, X_test and y_test."""
    with np.load(get_data_path("mnist.npz")) as arrays:
        X, y = arrays["x"].reshape(70_000, -1), arrays["y"]
    return X[:60_000], y[:60_000], X[60_000:], y[60_000:]


def load_newsgroups():
    """Return X_train, y_train, X_test and y_test, with X as sparse word counts."""
    documents, words, counts = gm.read_table(get_data_path("newsgroups_counts.csv.gz")).to_numpy().T
    labels = gm.read_table(get_data_path("newsgroups_docs.csv"))
    X = sparse.csr_array((counts, (documents, words)), shape=(len(labels), 10_000))
    y = labels["newsgroup"].to_numpy()
    is_train = (labels["split"] == "train").to_numpy()
    return X[is_train], y[is_train], X[~is_train], y[~is_train]


def encode_ordinal(table):
    """Return a float matrix with text as ordinal codes and missing values as NaN, the fastest input for peers."""
    columns = [column if column.dtype.is_numeric() else column.rank("dense") - 1 for column in table]
    return np.column_stack([column.cast(float).to_numpy() for column in columns])
