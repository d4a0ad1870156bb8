"""Tables and helpers that the tests of column detection have in common."""

import numpy as np
import pandas as pd

import gapmix as gm
from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema

N_ROWS = 120
IS_MISSING = np.arange(N_ROWS) % 10 == 3
IGNORE_EXCLUDED = "ignore:Excluded from the model:gapmix.GapmixWarning"
IGNORE_MAX_ITER = "ignore:.*Raise max_iter:gapmix.GapmixWarning"  # the neural network case has few epochs
IGNORE_SENTINELS = "ignore:Sentinel values detected:gapmix.GapmixWarning"


def make_people():
    rng = np.random.default_rng(100)
    return pd.DataFrame({"age": rng.integers(20, 70, N_ROWS), "weight": rng.normal(70, 9, N_ROWS).round(1)})


def make_dates():
    rng = np.random.default_rng(101)
    return pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 40, N_ROWS) * 23, "D")


def infer_column(name, values, **options):
    """Return the schema entry of `values` as an extra column of `make_people`."""
    return infer_schema(open_table(make_people().assign(**{name: values})), quiet=True, **options)[name]


def iter_imputed_tables(table):
    yield gm.Imputer(random_state=0).fit_transform(table)
    yield gm.Imputer("simple").fit_transform(table)
    yield gm.Mixture(2, random_state=0).fit(table).impute(table)
    yield gm.multiple_impute(table, 1, random_state=0)[0]


def iter_sampled_tables(table):
    for model in (gm.Mixture(2, random_state=0), gm.JointModel(random_state=0)):
        yield model.fit(table).sample(1000, random_state=0)
