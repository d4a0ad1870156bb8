"""The forward-backward kernel against an explicit sum over all paths."""

import numpy as np
import pytest
from scipy import special

from gapmix.mixture.latent.markov_kernels import run_forward_backward


@pytest.mark.parametrize("n_components", [1, 2, 3, 4, 5, 8, 9, 17])
def test_run_forward_backward_matches_the_sum_over_all_paths(n_components):
    rng = np.random.default_rng(n_components)
    # The probabilities are so extreme that the kernel must rescale some steps.
    densities = special.softmax(rng.normal(0, 40, (2, n_components, 3)), axis=1)
    matrices = special.softmax(rng.normal(0, 40, (2, 3, n_components, n_components)), axis=3)
    buffer, scores, counts = densities.reshape(-1, 3).copy(), np.zeros((2, 3)), np.zeros(matrices.shape)
    run_forward_backward(buffer, np.array([0]), np.array([3]), np.ones(3), matrices, np.empty((0, 0)), scores, counts)
    posterior = buffer.reshape(2, n_components, 3)
    for start, (density, (initial, first_step, second_step)) in enumerate(zip(densities, matrices, strict=True)):
        joint = np.einsum(
            "i,i,ij,j,jk,k->ijk", initial[0], density[:, 0], first_step, density[:, 1], second_step, density[:, 2]
        )
        assert scores[start, 0] == pytest.approx(np.log(joint.sum()))
        joint /= joint.sum()
        np.testing.assert_allclose(counts[start, 1:], [joint.sum(axis=2), joint.sum(axis=0)], atol=1e-12)
        np.testing.assert_allclose(posterior[start, :, 1], joint.sum(axis=(0, 2)), atol=1e-12)
