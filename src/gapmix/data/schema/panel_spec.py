"""The time structure of a longitudinal model."""

from typing import NamedTuple

import numpy as np

from gapmix.utils.errors import InputError
from gapmix.utils.records import stored
from gapmix.utils.text import format_list
from gapmix.utils.typing import Array, FloatArray, IntArray

CURVE_BLOCK_TYPES = {
    "numeric": "normal_curve",
    "count": "count_curve",
    "categorical": "binary_curve",
    "discrete": "binary_curve",
}
MAX_WAVES = 30

_MILLISECONDS_PER_DAY = 86400e3
_MIN_CALENDAR_YEAR, _MAX_CALENDAR_YEAR = 1500, 2200


@stored(
    "panel",
    "waves wave_names step stationary degree n_random variance_by_wave earliest latest is_dated is_long rows_per_unit",
    noise_shares="residual_variance_fractions",
)
class PanelSpec(NamedTuple):
    """The times of a growth model (if `degree` is set) or of a latent Markov model (if it is None).

    Attributes
    ----------
    waves, wave_names : tuple
        The times that are common to all subjects and their labels, if there are at most `MAX_WAVES`. Every Markov chain
        then starts at the first wave.
    step : float
        The time between Markov steps if there are no waves, and otherwise 0.
    stationary : bool
        Whether one transition matrix applies to all steps.
    degree : int or None
        The polynomial degree of the growth curves.
    n_random : int
        The number of curve coefficients that are random effects.
    variance_by_wave : bool
        Whether each wave has a separate residual variance.
    earliest, latest : float
        The range of the training times.
    is_dated : bool
        Whether times are days since 1970-01-01.
    is_long : bool
        Whether the sequences are so long that the sample size is the number of rows, not of subjects.
    rows_per_unit : float
        The mean number of rows per subject, or 1 if `is_long`.
    residual_variance_fractions : tuple of float
        For each column, the approximate residual fraction of a normal outcome's variance. It scales the prior.
    """

    waves: tuple[float, ...]
    wave_names: tuple[str, ...]
    step: float = 0.0
    stationary: bool = True
    degree: int | None = None
    n_random: int = 0
    variance_by_wave: bool = False
    earliest: float = 0.0
    latest: float = 1.0
    is_dated: bool = False
    is_long: bool = False
    rows_per_unit: float = 1.0
    residual_variance_fractions: tuple[float, ...] = ()

    @property
    def origin(self) -> float:
        """The time at which intercepts are reported: `earliest` for dates and calendar years, and otherwise 0."""
        are_years = _MIN_CALENDAR_YEAR < self.earliest <= self.latest < _MAX_CALENDAR_YEAR
        return self.earliest if self.is_dated or are_years else 0.0

    def restore_times(self, times: FloatArray) -> Array:
        """Return `times` as datetime64 values if `is_dated`, and otherwise unchanged."""
        return np.rint(times * _MILLISECONDS_PER_DAY).astype("datetime64[ms]") if self.is_dated else times

    def format_time(self, time: float) -> str:
        """Return the label of `time`: its wave name, its ISO date or the number."""
        if time in self.waves:
            return self.wave_names[self.waves.index(time)]
        if self.is_dated:
            return str(np.datetime_as_string(self.restore_times(np.array(time)), "auto"))
        return f"{time:.10g}"

    @property
    def has_curves(self) -> bool:
        """Whether the model is a growth model, in which a subject has one class at all times."""
        return self.degree is not None

    @property
    def time_scale(self) -> tuple[float, float]:
        """The center and scale that map the training times to the range from -1 to 1."""
        return (self.earliest + self.latest) / 2, (self.latest - self.earliest) / 2 or 1.0

    def find_wave_indices(self, times: FloatArray) -> IntArray:
        """Return the index in `waves` of each of `times`. Raise `InputError` for a time that is not a wave."""
        indices = np.searchsorted(self.waves, times).clip(max=len(self.waves) - 1)
        unknown_times = np.unique(times[np.take(self.waves, indices) != times])
        if len(unknown_times):
            raise InputError(
                f"The model has the waves {format_list(self.wave_names)}, and none at time {unknown_times[0]:g}."
            )
        return indices
