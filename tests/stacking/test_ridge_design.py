"""The design matrix of the linear base model."""

import numpy as np
import pytest

from gapmix.stacking.scaler import RobustFeatureScaler


@pytest.mark.parametrize("n_levels", [[0, 0, 3, 5], [0, 0], [3, 5]], ids=["mixed", "numeric", "categorical"])
def test_build_design_matches_an_explicit_dense_matrix(n_levels):
    rng = np.random.default_rng(0)
    feature_matrix = np.column_stack(
        [
            rng.integers(count + 1, size=60) if count else np.where(rng.random(60) < 0.2, np.nan, rng.normal(size=60))
            for count in n_levels
        ]
    ).astype(float)
    scaler = RobustFeatureScaler.from_feature_matrix(feature_matrix, np.array(n_levels))
    blocks = [np.ones(60)]
    for count, raw, scaled in zip(n_levels, feature_matrix.T, scaler.transform(feature_matrix).T, strict=True):
        blocks += [raw[:, None] == np.arange(count + 1)] if count else [np.nan_to_num(scaled), np.isnan(scaled)]
    expected = np.column_stack(blocks)
    targets, weights, coefficients = rng.normal(size=60), rng.random(60), rng.normal(size=scaler.n_inputs)

    design = scaler.build_design(feature_matrix)
    gram, right_side = design.build_normal_equations(targets, weights)
    np.testing.assert_allclose(design.multiply_coefficients(coefficients), expected @ coefficients)
    np.testing.assert_allclose(gram, expected.T @ (expected * weights[:, None]), atol=1e-12)
    np.testing.assert_allclose(right_side, expected.T @ (weights * targets), atol=1e-12)
