"""Convert an array or frame passed as `KMeans(init=...)` to initial centers."""

import numpy as np

from gapmix.data.adapters.factory import detect_container, open_table
from gapmix.data.encoding.raw_table import encode_raw_numeric_table
from gapmix.data.schema.matching import match_columns
from gapmix.data.schema.schema import Schema
from gapmix.data.targets import encode_labels
from gapmix.kmeans.points import PointSet
from gapmix.utils.arrays import UNWEIGHTED
from gapmix.utils.errors import InputError
from gapmix.utils.typing import FloatArray


def parse_initial_centers(init: object, points: PointSet, n_clusters: int) -> FloatArray:
    """Return centers for `points` from a frame of rows, a label for each row, or an array like `cluster_centers_`."""
    if detect_container(init) != "numpy":
        return _encode_center_rows(init, points.schema, n_clusters)
    values = np.asarray(init)
    if values.ndim == 1:
        classes, labels = encode_labels(init, len(points.table), "init")
        if len(classes) != n_clusters:
            raise InputError(f"init has {len(classes)} distinct labels, but n_clusters is {n_clusters}.")
        return points.compute_centers(slice(None), points.weights, labels, n_clusters)
    shape = (n_clusters, points.n_numeric + points.table.n_levels)
    if values.shape != shape or not np.isfinite(values.astype(np.float64)).all():
        raise InputError(f"init must be finite centers of shape {shape}; got shape {values.shape}.")
    centers = np.zeros((n_clusters, shape[1] + 1))
    centers[:, :-1] = values
    centers[:, : points.n_numeric] -= points.origin
    return centers


def _encode_center_rows(frame: object, schema: Schema, n_clusters: int) -> FloatArray:
    adapter = match_columns(schema, open_table(frame), "KMeans")
    rows = PointSet(schema, encode_raw_numeric_table(adapter, schema), UNWEIGHTED)
    if adapter.n_rows != n_clusters:
        raise InputError(f"init has {adapter.n_rows} rows, but n_clusters is {n_clusters}.")
    return rows.compute_centers(slice(None), UNWEIGHTED, np.arange(n_clusters), n_clusters)
