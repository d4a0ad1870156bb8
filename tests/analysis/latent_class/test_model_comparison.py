"""Tests of `compare` and of its likelihood-ratio tests."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import gapmix as gm
from gapmix import analysis
from gapmix.analysis.latent_class.vlmr import compute_weighted_chi_squared_tail
from tests.analysis.datasets import make_study


@pytest.mark.slow
def test_compare_matches_goodman_1974(data_directory):
    table = gm.read_table(data_directory / "values.csv")
    with pytest.warns(gm.GapmixWarning, match="With 3 classes the model is not identified"):
        result = analysis.compare(table, [1, 2, 3], blrt=19, n_init=10, random_state=0)
    row = result.row(1, named=True)
    assert result["identified"].to_list() == [True, True, False]
    assert (row["g_squared"], row["chi_squared"], row["df"]) == pytest.approx((2.72, 2.72, 6), abs=0.005)
    assert row["sabic"] == pytest.approx(2 * 504.46767 + 9 * np.log(218 / 24), abs=1e-3)
    assert row["blrt_p_value"] == 1 / 20 < result["blrt_p_value"][2]
    assert 0.6 < row["entropy"] < 0.8


def test_compare_omits_p_values_for_sparse_contingency_table(data_directory):
    table = gm.read_table(data_directory / "carcinoma.csv")
    assert analysis.compare(table, [3], n_init=5, random_state=0)["g_squared_p_value"].is_nan().all()


def test_compare_rejects_blrt_with_sampling_weights():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(5, 2, (400, 1)), rng.uniform(1, 9, 400)
    with pytest.raises(gm.InputError, match="sampling weights"):
        analysis.compare(X, [1, 2], sample_weight=weights, weight_type="sampling", blrt=True, random_state=0)


def test_compare_scales_penalties_by_design_effect():
    X, _ = make_study()
    clusters = np.tile(np.arange(len(X)), 2)
    duplicated = analysis.compare(pl.concat([X, X]), [1, 2], cluster=clusters, random_state=0)
    original = analysis.compare(X, [1, 2], random_state=0)
    np.testing.assert_allclose(duplicated["scaling_correction"], 2 * original["scaling_correction"], rtol=2e-3)
    assert duplicated["design_bic"].diff()[1] == pytest.approx(2 * original["bic"].diff()[1], rel=2e-3)


@pytest.mark.parametrize(
    ("weights", "threshold", "expected"),
    [([2.0] * 5, 20.0, stats.chi2.sf(10, 5)), ([1.0, 1, -1, -1], 3.0, np.exp(-1.5) / 2), ([1.0] * 3, 9e3, 0)],
)
def test_compute_weighted_chi_squared_tail_matches_closed_forms(weights, threshold, expected):
    assert compute_weighted_chi_squared_tail(np.array(weights), threshold) == pytest.approx(expected, abs=1e-6)
