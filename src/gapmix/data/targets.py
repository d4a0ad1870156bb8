"""Read class labels from any table library. A missing value marks an unlabeled row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.factory import open_columns
from gapmix.data.codecs.base import ColumnCodec
from gapmix.data.codecs.levels import CategoricalCodec
from gapmix.data.column import Column
from gapmix.data.factor import Level, as_level, count_levels, find_level_index, get_level_sort_key
from gapmix.utils.arrays import sum_by_group
from gapmix.utils.errors import InputError
from gapmix.utils.text import format_list
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

_NEGATIVE_POSITIVE_PAIRS = [
    pair.split("/") for pair in ("0/1", "-1/1", "false/true", "f/t", "no/yes", "n/y", "negative/positive", "neg/pos")
]


def _make_no_label_error(name: str) -> InputError:
    return InputError(f"{name} has no label: every value is missing.")


def index_labels(
    adapter: TableAdapter, column_index: int = 0, unlabeled: object = None
) -> tuple[tuple[Level, ...], IntArray]:
    """Return a column's sorted distinct labels, and each row's label index (-1 if missing or equal to `unlabeled`)."""
    adapter.factorize_small_integers([column_index])
    factor = adapter.get_factor(column_index)
    unlabeled_markers = () if unlabeled is None else (as_level(unlabeled), str(unlabeled))
    labels = tuple(level for level in count_levels(factor) if level not in unlabeled_markers)
    index_by_label = {label: index for index, label in enumerate(labels)}
    lookup = np.array([-1, *(index_by_label.get(as_level(value), -1) for value in factor.values)])
    return labels, lookup.take(factor.codes)


def encode_labels(values: object, n_rows: int, name: str) -> tuple[tuple[Level, ...], IntArray]:
    """Apply `index_labels` to the argument `name`, whose `values` must be one column with at least one label."""
    adapter = open_columns(values, n_rows, name)
    if len(adapter.names) != 1:
        raise InputError(f"{name} must be one column of labels; got {len(adapter.names)} columns.")
    levels, indices = index_labels(adapter)
    if not levels:
        raise _make_no_label_error(name)
    return levels, indices


@dataclass(frozen=True)
class Target:
    """One column of class labels.

    Attributes
    ----------
    column : Column
        The target's name, levels and dtype.
    classes : ndarray of shape (n_classes,)
        The levels, in the dtype of the input where possible.
    indices : ndarray of shape (n_rows,)
        Each row's class index, or -1 if it is unlabeled.
    """

    column: Column
    classes: Array
    indices: IntArray

    @classmethod
    def from_adapter(
        cls, adapter: TableAdapter, column_index: int = 0, unlabeled: object = None, allow_empty: bool = False
    ) -> Target:
        """Read one column of `y`. Raise `InputError` for non-integer numbers, or for no labels unless `allow_empty`."""
        levels, indices = index_labels(adapter, column_index, unlabeled)
        if not levels and not allow_empty:
            raise _make_no_label_error("y")
        if adapter.get_content_type(column_index) == "numbers" and any(isinstance(level, float) for level in levels):
            example = next(level for level in levels if isinstance(level, float))
            raise InputError(f"Unknown label type: continuous. y contains {example}; a classifier needs classes.")
        name = adapter.names[column_index]
        if len(adapter.names) == 1 and not (isinstance(name, str) and name):
            name = "target"
        numbers = adapter.get_stored_numbers(column_index) if adapter.container == "numpy" else None
        column = Column(name, "categorical", ColumnCodec(), *adapter.get_storage(column_index))
        target = cls(column, np.empty(0, dtype=object if numbers is None else numbers.dtype), indices)
        target = target._with_levels(levels)
        if target.classes.dtype == object:  # intervals and dates are matched as text, but predicted as objects
            values = adapter.get_factor(column_index).values
            originals = {as_level(value): value for value in values if not isinstance(value, str)}
            target.classes[:] = [originals.get(level, level) if isinstance(level, str) else level for level in levels]
        return target

    def _with_levels(self, levels: tuple[Level, ...]) -> Target:
        if set(map(type, levels)) not in ({int}, {bool}):
            classes = np.array(levels, dtype=object)
        elif self.classes.dtype == object:
            classes = np.array(levels)
        else:
            classes = np.array(levels, dtype=self.classes.dtype)
        codec = CategoricalCodec(levels=levels, frequencies=np.full(len(levels), 1 / max(len(levels), 1)))
        return Target(replace(self.column, coding=codec), classes, self.indices)

    def align_classes(self, previous_classes: Iterable[Level], classes: object) -> Target:
        """Reindex the labels over their union with `previous_classes` and the `classes` argument of `partial_fit`."""
        declared_classes = []
        if classes is not None:
            declared_classes = [as_level(value) for value in np.asarray(classes, dtype=object).ravel()]
        if declared_classes and (unknown := [level for level in self.column.levels if level not in declared_classes]):
            raise InputError(f"y contains {format_list(unknown)}, which is not in classes.")
        levels = tuple(sorted({*previous_classes, *declared_classes, *self.column.levels}, key=get_level_sort_key))
        if not levels:
            raise _make_no_label_error("y")
        lookup = np.array([*(levels.index(level) for level in self.column.levels), -1])
        return replace(self._with_levels(levels), indices=lookup[self.indices])

    def compute_loss_weights(self, weights: FloatArray) -> FloatArray:
        """Return explicit row weights, of shape (n_rows,), that are 0 for unlabeled rows."""
        return np.where(self.indices >= 0, weights if len(weights) else 1.0, 0.0)

    def find_class_index(self, label: object, description: str = "class") -> int:
        """Return the index of the class `label`; see `find_level_index`."""
        return find_level_index(self.column.levels, label, description)

    def choose_positive_class(self, positive_label: object, class_weights: FloatArray) -> int:
        """Return the index of the positive class of a binary target.

        It is `positive_label` if that is not None; else the affirmative label, such as "yes"; else the class with the
        smaller of `class_weights`, or the second on a tie.
        """
        if positive_label is not None:
            return self.find_class_index(positive_label, "positive class")
        labels = [str(level).casefold() for level in self.column.levels]
        for negative, positive in _NEGATIVE_POSITIVE_PAIRS:
            if set(labels) == {negative, positive}:
                return labels.index(positive)
        return 1 if class_weights[1] <= class_weights[0] else 0

    def sum_class_weights(self, weights: FloatArray) -> FloatArray:
        """Return the total row weight of each class."""
        return sum_by_group(self.indices + 1, self.compute_loss_weights(weights), len(self.classes) + 1)[1:]

    def mask_unlabeled_weights(self, weights: FloatArray) -> FloatArray:
        """Return `weights` with 0 for unlabeled rows; see `mask_weights`."""
        return mask_weights(self.indices >= 0, weights)


def mask_weights(has_target: BoolArray, weights: FloatArray) -> FloatArray:
    """Return `weights` with 0 where `has_target` is False. Empty weights stay empty if every row has a target."""
    if has_target.all():
        return weights
    masked_weights: FloatArray = np.where(has_target, weights if len(weights) else 1.0, 0.0)
    if not masked_weights.any():
        raise InputError("No row has both a value of y and a sample_weight above zero.")
    return masked_weights


def is_correct_prediction(target: Target, classes: Array, predicted: IntArray) -> BoolArray:
    """Return a mask of the rows whose label in `target` is ``classes[predicted]``."""
    index_by_class = {as_level(value): index for index, value in enumerate(classes)}
    lookup = np.array([*(index_by_class.get(level, -1) for level in target.column.levels), -1])
    return lookup[target.indices] == predicted


def read_aligned_targets(
    y: object, n_rows: int, target_columns: Sequence[Column], unlabeled: object = None
) -> list[Target]:
    """Read each column of one partition's `y`, indexed over the levels of the corresponding `target_columns`."""
    adapter = open_columns(y, n_rows, "y")
    return [
        Target.from_adapter(adapter, index, unlabeled, allow_empty=True).align_classes(column.levels, None)
        for index, column in enumerate(target_columns)
    ]
