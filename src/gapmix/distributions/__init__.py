"""Categorical, Beta and Dirichlet distributions, with conjugate updates."""

from gapmix.distributions.beta import Beta
from gapmix.distributions.categorical import Categorical
from gapmix.distributions.dirichlet import Dirichlet

__all__ = ["Beta", "Categorical", "Dirichlet"]
