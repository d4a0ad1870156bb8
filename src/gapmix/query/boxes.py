"""Partition the sample space into boxes on which a formula is constant."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from gapmix.data.codecs.continuous import AffineCodec
from gapmix.data.schema.schema import Schema
from gapmix.query.density import Box, NoClosedFormError, ValueInterval
from gapmix.query.formula import (
    FALSE,
    Formula,
    evaluate_formula,
    find_threshold,
    get_column_indices,
    iter_predicates,
    replace_column,
)
from gapmix.utils.typing import FloatArray

# Maps a column index to the values of a discrete column as formulas represent them, or to None if it is continuous.
type SupportLookup = Callable[[int], FloatArray | None]

_MAX_STEPS = 3000


def partition_into_boxes(schema: Schema, get_support: SupportLookup, formula: Formula) -> list[tuple[Box, float]]:
    """Return disjoint boxes that cover the region where `formula` is not 0, each with the formula's value on it.

    One column is eliminated at a time. Raise `NoClosedFormError` if the formula is not piecewise constant on boxes, or
    if it needs too many of them.
    """
    boxes: list[tuple[Box, float]] = []
    stack = [(formula, Box())]
    for _ in range(_MAX_STEPS):
        if not stack:
            return boxes
        formula, box = stack.pop()
        if isinstance(formula, float):
            if formula:
                boxes.append((box, formula))
            continue
        # Discrete columns go first: once they are fixed, a predicate may depend on only one continuous column.
        column_index = min(get_column_indices(formula), key=lambda index: (get_support(index) is None, index))
        support = get_support(column_index)
        if support is None:
            for residual, bounds in _split_continuous_column(
                schema.columns[column_index].coding, formula, column_index
            ):
                stack.append((residual, box.intersect_with(Box(ranges={column_index: bounds}))))
        else:
            for residual, mask in _split_discrete_column(support, formula, column_index).items():
                stack.append((residual, box.intersect_with(Box(masks={column_index: mask}))))
    raise NoClosedFormError


def _split_discrete_column(support: FloatArray, formula: Formula, column_index: int) -> dict[Formula, FloatArray]:
    """Return a mask over `support` for each distinct formula that remains after substituting a value of the column."""
    predicates = list(iter_predicates(formula, column_index))
    representatives = groups = np.arange(len(support))
    if all(len(get_column_indices(predicate)) == 1 for predicate in predicates):
        # Values on which all predicates agree leave the same formula, so one substitution per group is enough.
        outcomes = np.array([evaluate_formula(item, {column_index: support}) for item in predicates], dtype=np.float64)
        keys = np.ascontiguousarray(outcomes.T).view(f"V{outcomes.itemsize * len(predicates)}").ravel()
        _, representatives, groups = np.unique(keys, return_index=True, return_inverse=True)
    if len(representatives) > _MAX_STEPS:
        raise NoClosedFormError
    masks: dict[Formula, FloatArray] = {}
    for group, representative in enumerate(representatives):
        residual = replace_column(formula, column_index, support[representative])
        masks[residual] = masks.get(residual, np.zeros(len(support))) + (groups == group)
    return masks


def _split_continuous_column(
    codec: AffineCodec, formula: Formula, column_index: int
) -> list[tuple[Formula, ValueInterval]]:
    """Return the maximal intervals of a continuous column on which the remaining formula is the same and not 0."""
    thresholds = [find_threshold(predicate) for predicate in iter_predicates(formula, column_index)]
    if None in thresholds:
        raise NoClosedFormError
    # Rounding to 15 digits merges thresholds that differ only by floating-point error.
    points = sorted(
        {float(f"{value:.15g}") for value in thresholds if value is not None and np.isfinite(value)} or {0.0}
    )
    # The intervals alternate between the values that round to a threshold and the values between two thresholds.
    edges = [-np.inf, *[*codec.compute_rounding_interval(point) for point in points], np.inf]
    representatives = [points[0] - 1 - abs(points[0])]
    for point, next_point in pairwise(points):
        representatives += [point, (point + next_point) / 2]
    representatives += [points[-1], points[-1] + 1 + abs(points[-1])]
    intervals: list[tuple[Formula, ValueInterval]] = []
    for (low, high), representative in zip(pairwise(edges), representatives, strict=True):
        if low < high:
            residual = replace_column(formula, column_index, representative)
            extends_previous = bool(intervals) and intervals[-1][0] == residual
            start = intervals.pop()[1][0] if extends_previous else low
            intervals.append((residual, (start, high)))
    return [(residual, bounds) for residual, bounds in intervals if residual != FALSE]
