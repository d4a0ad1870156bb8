"""Derive independent random number generators from a `random_state` argument."""

from numbers import Integral

import numpy as np

from gapmix.utils.errors import InputError

type RandomState = int | np.random.Generator | np.random.RandomState | None


def resolve_seed(random_state: RandomState) -> int:
    """Return the integer seed from which all generators of one call are derived."""
    if random_state is None:
        return int(np.random.default_rng().integers(2**63))
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(8), "little")
    if isinstance(random_state, Integral) and random_state >= 0:
        return int(random_state)
    raise InputError(f"random_state must be None, a non-negative integer or a NumPy generator; got {random_state!r}.")


def make_rng(seed: int, *stream_key: int) -> np.random.Generator:
    """Return a generator that depends only on `seed` and `stream_key`, and not on the thread or the call order."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=stream_key)))
