"""Compare the seeding kernel with a direct Lloyd iteration."""

import numpy as np

from gapmix.kmeans import seeding_kernels


def test_partition_points_matches_lloyd_iteration():
    rng = np.random.default_rng(0)
    points, weights, labels = rng.normal(size=(3, 200)), rng.random(200), np.empty((2, 200), dtype=np.int64)
    uniforms = rng.random((1, 4, 3))
    seeding_kernels.partition_points(points, weights[None], uniforms, 1, labels[:1])
    seeding_kernels.partition_points(points, weights[None], uniforms, 2, labels[1:])
    centers = [np.average(points[:, labels[0] == k], axis=1, weights=weights[labels[0] == k]) for k in range(4)]
    squared_distances = [((points.T - center) ** 2).sum(axis=1) for center in centers]
    assert labels[1].tolist() == np.argmin(squared_distances, axis=0).tolist()
