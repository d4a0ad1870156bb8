"""A large sample that is generated once for each model, so that most queries only need to count its rows."""

import numpy as np

from gapmix.autoregressive.model import AutoregressiveEnsemble
from gapmix.autoregressive.sampling import SamplingMode, sample_particles
from gapmix.autoregressive.streams import SAMPLE_CACHE_STREAM
from gapmix.parallel.threads import map_in_threads
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import FloatArray

_SAMPLES_PER_TRAINING_ROW = 10
_MIN_SAMPLES = 40_000
_MAX_SAMPLES = 300_000
_MAX_CELLS = 10**7


def get_cached_sample(model: AutoregressiveEnsemble) -> FloatArray:
    """Return the model's cached sample, of shape (n_variables, n_samples). The first call generates it."""
    cache = model.sample_cache
    if cache.cells is None:
        cache.cells = _sample_rows_from_members(model)
    return cache.cells


def _sample_rows_from_members(model: AutoregressiveEnsemble) -> FloatArray:
    """Sample equally many rows from each member, and drop those that violate a constraint."""
    n_samples = min(
        max(_SAMPLES_PER_TRAINING_ROW * model.n_rows, _MIN_SAMPLES), _MAX_SAMPLES, _MAX_CELLS // len(model.bins)
    )
    rows_per_member = n_samples // len(model.members) + 1

    def sample_member(index: int) -> FloatArray:
        rng = make_rng(model.seed, SAMPLE_CACHE_STREAM, index)
        cells, weights = sample_particles(model, model.members[index], rows_per_member, rng, SamplingMode.STRATIFIED)
        return cells if weights.all() else cells[:, weights > 0]

    return np.hstack(map_in_threads(sample_member, range(len(model.members))))
