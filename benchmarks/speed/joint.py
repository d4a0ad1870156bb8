"""Timed cases that fit a joint model to half of a real table, and sample as many rows."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import gapmix as gm
from benchmarks.harness import Comparison, TimedCall, register_case
from benchmarks.query_datasets import load_dataset, split_train_test

ENSEMBLE_SIZE = 16


def sample_with_sequential_trees(frame, n_rows, rng):
    """Sample each column from the rows in its leaf of a tree on the previous columns, as synthpop does."""
    ranks = np.transpose([pd.factorize(frame[name], sort=True)[0] for name in frame]).astype(np.float32)
    column_order = rng.permutation(frame.shape[1])
    donors = {column_order[0]: rng.integers(len(frame), size=n_rows)}
    for step, column in enumerate(column_order[1:], start=1):
        tree_class = DecisionTreeRegressor if frame.dtypes.iloc[column].kind in "if" else DecisionTreeClassifier
        tree = tree_class(min_samples_leaf=10, max_features=0.8).fit(ranks[:, column_order[:step]], ranks[:, column])
        training_leaves = tree.apply(ranks[:, column_order[:step]])
        sample_leaves = tree.apply(np.transpose([ranks[rows, index] for index, rows in donors.items()]))
        row_order = training_leaves.argsort()
        starts, stops = (training_leaves[row_order].searchsorted(sample_leaves, side) for side in ("left", "right"))
        donors[column] = row_order[rng.integers(starts, stops)]
    return pd.DataFrame({frame.columns[index]: frame.iloc[rows, index].array for index, rows in donors.items()})


def sample_with_arf(frame):
    from arfpy import arf

    frame = frame.set_axis(range(frame.shape[1]), axis=1)  # arfpy looks columns up by index
    np.in1d = lambda a, b: np.isin(a, b).ravel()  # noqa: NPY201  (arfpy still calls it)
    model = arf.arf(frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category")), verbose=False)
    model.forde()
    return model.forge(len(frame))


def make_joint_model_call(table):
    return TimedCall("gapmix", lambda: gm.JointModel().fit(table).sample(len(table)))


@register_case("joint_chains")
def compare_sequential_trees():
    """Time one member of the peer's ensemble, and assume that the ensemble scales perfectly to two cores."""
    for name in ("adult.csv.gz", "openintro/loans_full_schema", "modeldata/credit_data"):
        table, _ = split_train_test(load_dataset(name), seed=0)
        n_rows = len(table) // ENSEMBLE_SIZE
        run_peer = partial(sample_with_sequential_trees, table.to_pandas(), n_rows, np.random.default_rng(0))
        peer = TimedCall("scikit-learn", run_peer, target_speedup=10, time_multiplier=ENSEMBLE_SIZE / 2)
        yield Comparison(make_joint_model_call(table), [peer], label=name)


@register_case("joint_arf")
def compare_arf():
    for name in ("adult.csv.gz", "modeldata/credit_data"):
        table, _ = split_train_test(load_dataset(name).drop_nulls(), seed=0)
        peer = TimedCall("arfpy", partial(sample_with_arf, table.to_pandas()), target_speedup=20)
        yield Comparison(make_joint_model_call(table), [peer], label=name)
