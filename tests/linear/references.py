"""Design matrices and numerical derivatives for the tests of the linear and neural models."""

import numpy as np

from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema
from gapmix.linear.inputs import LinearInputEncoder


def build_design(X):
    adapter = open_table(X)
    return LinearInputEncoder.from_table(infer_schema(adapter, raw_numeric=True), adapter).build_design(adapter)


def compute_finite_differences(function, point, step=1e-6):
    """Return the central difference of `function` for each entry of `point`, stacked on the first axis."""
    offsets = np.eye(point.size).reshape(-1, *point.shape) * step
    return np.array([(function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets])
