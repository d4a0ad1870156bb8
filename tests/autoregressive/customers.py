"""A simulated customer table with known constraints, and a model of it that several test modules use."""

from functools import cache

import numpy as np
import polars as pl

import gapmix as gm


def fit_joint_model(table, sample_weight=None):
    """Return the default `JointModel` of `table`, with a fixed seed."""
    return gm.JointModel(random_state=0).fit(table, sample_weight=sample_weight)


def make_customer_table(n_rows=2000, seed=0):
    """Return a table with equations, lookups, inequalities, a skip pattern and a threshold effect."""
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 80, n_rows)
    town = rng.integers(0, 40, n_rows)
    wage = rng.lognormal(7 + age / 100, 0.4).round(2)
    bonus = rng.exponential(200, n_rows).round(2)
    bonus[rng.random(n_rows) >= 0.5] = 0.0
    height = rng.normal(1.72, 0.1, n_rows).round(2)
    weight = rng.normal(75, 11, n_rows).round(1)
    visits = rng.poisson(4, n_rows)
    arrival = np.datetime64("2019-01-01") + rng.integers(0, 1500, n_rows)
    return pl.DataFrame(
        {
            "age": age,
            "band": np.array(["young", "middle", "old"])[np.digitize(age, [31, 67])],
            "town": np.char.add("t", town.astype(str)),
            "county": np.array(list("ABCDE"))[town % 5],
            "wage": wage,
            "bonus": bonus,
            "pay": (wage + bonus).round(2),
            "height": height,
            "weight": weight,
            "bmi": (weight / height**2).round(1),
            "log_wage": np.log(wage),
            "visits": visits,
            "purchases": rng.binomial(visits, 0.6),
            "married": rng.choice(["yes", "no"], n_rows),
            "spouse_age": age + rng.integers(-9, 10, n_rows),
            "arrival": arrival,
            "departure": arrival + rng.integers(1, 6, n_rows),
            "audited": np.where(bonus > 500, rng.random(n_rows) < 0.99, rng.random(n_rows) < 0.1),
        }
    ).with_columns(pl.when(married="yes").then("spouse_age"))


@cache
def get_customer_model():
    """Return the model of the default customer table. It is fitted once, so tests must not modify it."""
    return fit_joint_model(make_customer_table())
