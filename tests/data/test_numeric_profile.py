"""Order statistics of numeric columns."""

import numpy as np
import pytest
from scipy import stats

from gapmix.data.numeric_profile import NumericProfile
from gapmix.utils.arrays import UNWEIGHTED


def test_numeric_profile_matches_scipy_for_weighted_and_repeated_rows():
    rng = np.random.default_rng(0)
    values = np.sort(rng.gamma(2, size=300).round(1))
    weights = rng.integers(1, 4, 300)
    repeated = values.repeat(weights)
    expected_moments = [len(repeated), repeated.mean(), repeated.std(), stats.skew(repeated)]
    for profile in (
        NumericProfile.from_values("x", values[::-1], weights[::-1].astype(float)),
        NumericProfile.from_values("x", repeated, UNWEIGHTED),
    ):
        moments = [profile.observed_weight, profile.mean, profile.std, profile.skewness]
        np.testing.assert_allclose(moments, expected_moments)
        assert profile.n_distinct == len(np.unique(values))
        assert (profile.mode, profile.mode_weight) == tuple(stats.mode(repeated))
        assert profile.rounding_step == pytest.approx(0.1)
        assert profile.quantiles.tolist() == repeated.take(np.arange(33) * len(repeated) // 32, mode="clip").tolist()
