"""Holdout splits and bootstrap resampling."""

import numpy as np
import pytest

from gapmix.utils.resampling import (
    assign_folds,
    make_holdout_masks,
    sample_bootstrap_counts,
    select_holdout_fraction,
    split_in_half,
)


def test_assign_folds_balances_each_stratum_and_skips_ineligible_rows():
    strata = np.repeat([0, 1, -1], [50, 10, 7])
    folds = assign_folds(5, np.random.default_rng(0), strata=strata)
    assert np.bincount(folds[strata == 0]).tolist() == [10] * 5
    assert np.bincount(folds[strata == 1]).tolist() == [2] * 5
    assert (folds[strata == -1] == -1).all()


def test_assign_folds_keeps_groups_together_and_balances_the_rare_stratum():
    groups = np.arange(40).repeat(3)
    strata = np.zeros(120, dtype=int)
    strata[:15:3] = 1  # one row in each of five groups
    folds = assign_folds(5, np.random.default_rng(0), strata=strata, groups=groups)
    assert (np.ptp(folds.reshape(40, 3), axis=1) == 0).all()
    assert sorted(folds[strata == 1]) == [0, 1, 2, 3, 4]


def test_assign_folds_defaults_to_a_single_stratum():
    expected = assign_folds(3, np.random.default_rng(0), strata=np.zeros(10, dtype=int))
    np.testing.assert_array_equal(assign_folds(3, np.random.default_rng(0), n_rows=10), expected)
    np.testing.assert_array_equal(assign_folds(3, np.random.default_rng(0), groups=np.arange(10)), expected)
    with pytest.raises(TypeError, match="n_rows"):
        assign_folds(3, np.random.default_rng(0))


def test_select_holdout_fraction_is_stratified_and_respects_groups():
    rng = np.random.default_rng(0)
    strata = np.repeat([0, 1, -1], [80, 40, 8])
    assert np.bincount(strata[select_holdout_fraction(0.25, rng, strata=strata)]).tolist() == [20, 10]
    mask = select_holdout_fraction(0.25, rng, strata=strata, groups=np.arange(64).repeat(2))
    assert np.bincount(strata[mask]).tolist() == [20, 10]
    np.testing.assert_array_equal(mask[::2], mask[1::2])


def test_split_in_half_partitions_the_rows():
    first, second = split_in_half(11, np.random.default_rng(0))
    assert (len(first), len(second)) == (6, 5)
    assert sorted([*first, *second]) == list(range(11))


@pytest.mark.parametrize(
    ("n_groups", "max_rows", "expected_sizes"), [(2000, 5000, [400] * 5), (2000, 1000, [200]), (4, 5000, [0])]
)
def test_make_holdout_masks_chooses_the_folds_by_table_size(n_groups, max_rows, expected_sizes):
    groups = np.arange(2000) % n_groups
    masks = make_holdout_masks(np.zeros(2000, dtype=int), groups, max_rows, np.random.default_rng(0))
    assert [mask.sum() for mask in masks] == expected_sizes


def test_sample_bootstrap_counts_includes_63_percent_of_the_rows():
    counts = sample_bootstrap_counts(100_000, np.random.default_rng(0))
    assert counts.sum() == 100_000
    assert np.mean(counts > 0) == pytest.approx(0.632, abs=0.004)
