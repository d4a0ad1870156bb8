"""Cross-validation splits that keep a subject's rows together, and that never train on later rows."""

from typing import NamedTuple

import numpy as np

from gapmix.analysis.evaluation.thresholds import THRESHOLDS
from gapmix.data.adapters.factory import open_columns
from gapmix.data.panel.timeline import read_times
from gapmix.utils.errors import InputError
from gapmix.utils.resampling import assign_folds
from gapmix.utils.typing import BoolArray, FloatArray, IntArray, VectorLike

N_FOLDS = 5


class TrainTestSplit(NamedTuple):
    """The indices of the training rows and of the test rows."""

    train: IntArray
    test: IntArray


def make_random_splits(strata: IntArray, subjects: IntArray | None, rng: np.random.Generator) -> list[TrainTestSplit]:
    """Return five stratified folds, or only as many as a large table needs for precise scores.

    Rows with `strata == -1` are only used for training.
    """
    fold_indices = assign_folds(N_FOLDS, rng, strata=strata, groups=subjects)
    class_sizes = np.bincount(strata[strata >= 0])
    minority_size = np.median(class_sizes[(class_sizes > 0) & (class_sizes <= class_sizes.mean())])
    scored_proportion = max(
        THRESHOLDS.sufficient_rows / class_sizes.sum(), THRESHOLDS.sufficient_class_rows / minority_size
    )
    if subjects is not None:
        scored_proportion = max(scored_proportion, THRESHOLDS.sufficient_class_rows / subjects.max())
    n_splits = min(int(np.ceil(N_FOLDS * scored_proportion)), N_FOLDS)
    return [
        TrainTestSplit(train=np.flatnonzero(fold_indices != fold), test=np.flatnonzero(fold_indices == fold))
        for fold in range(n_splits)
    ]


def parse_time_column(time: VectorLike, is_scored: BoolArray) -> FloatArray:
    """Parse numbers or dates as floats. Only rows outside `is_scored` may be missing."""
    times = read_times(open_columns(time, len(is_scored), "time"), 0, None, False)[0]
    is_missing = np.isnan(times) & is_scored
    if is_missing.any():
        raise InputError(f"time has a missing value in row {is_missing.argmax()} (counting from 0).")
    return times


def assign_time_periods(times: FloatArray) -> IntArray | None:
    """Return each row's time decile, as groups for inner validation, or None for fewer than five periods."""
    periods = np.nanquantile(times, np.linspace(0.1, 0.9, 9)).searchsorted(times)
    return periods if len(np.unique(periods)) >= N_FOLDS else None


def make_forward_splits(
    is_scored: BoolArray, times: FloatArray, subjects: IntArray | None, rng: np.random.Generator
) -> list[TrainTestSplit]:
    """Split the later rows into up to five periods, each predicted from the earlier rows of other subjects."""
    scored_times = times[is_scored]
    quantiles = np.linspace(THRESHOLDS.initial_training_proportion, 1, N_FOLDS + 1)[:-1]
    period_starts = np.unique(np.quantile(scored_times, quantiles, method="higher"))
    period_starts = period_starts[period_starts > scored_times.min()]
    if not len(period_starts):
        raise InputError("Nearly all rows have the earliest value of time, so there are no later rows to predict.")
    subject_folds = None if subjects is None else rng.permutation(subjects.max() + 1)[subjects] % N_FOLDS
    splits = []
    for index, (start, end) in enumerate(zip(period_starts, [*period_starts[1:], np.inf], strict=True)):
        is_train = times < start
        is_test = is_scored & (start <= times) & (times < end)
        if subjects is not None:
            # A subject with earlier rows is tested in one period only, and is then removed from the training rows.
            is_test &= (subject_folds == index) | ~np.isin(subjects, subjects[is_train])
            is_train &= ~np.isin(subjects, subjects[is_test])
        splits.append(TrainTestSplit(train=np.flatnonzero(is_train), test=np.flatnonzero(is_test)))
    return splits
