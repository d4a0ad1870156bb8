"""Tests of the text of class profiles."""

from dataclasses import replace

import numpy as np
import polars as pl

import gapmix as gm
from gapmix.data.column_types import NUMBERS
from gapmix.mixture.summary.profile import ClassProfile


def test_class_profile_shows_roundoff_as_zero():
    rng = np.random.default_rng(0)
    classes = np.repeat([0, 1], [120, 80])
    X = pl.DataFrame({"spending": rng.normal(50.0 * classes, 2)})
    mixture = gm.Mixture(init=classes, covariance_type="diag", column_types="numeric").fit(X)._mixture
    parameters = mixture.parameters[NUMBERS]
    means = parameters.means.copy()
    means[0, 0] = mixture.schema.columns[0].coding.to_standard(np.array([3e-12]))
    profile = ClassProfile(
        replace(mixture, parameters=mixture.parameters | {NUMBERS: parameters._replace(means=means)})
    )

    assert 0 < profile.list_rows()[0].values[0] < 1e-11
    assert profile.list_distinctive_features(0)[0].startswith("spending is low (mean 0 vs. ")
    assert profile.build_table(["a", "b"]).rows[1][:3] == ["spending", "mean", "0"]
