"""A simulated two-class survey with local dependence and direct covariate effects."""

from functools import cache

import numpy as np
import polars as pl

LEVEL_COUNTS = {"a": 2, "b": 3, "c": 2, "d": 3, "e": 2}


@cache
def make_survey():
    """Return the items of `LEVEL_COUNTS` with missing values, a binary covariate g and a numeric covariate x."""
    rng = np.random.default_rng(0)
    n_rows = 1500
    x, g = rng.normal(2, 1, n_rows), rng.integers(2, size=n_rows)
    class_effect = np.where(rng.logistic(size=n_rows) + 0.5 * x + g > 1.5, 1.1, -1.1)
    common_factor = rng.normal(size=n_rows)
    logits = {
        "a": class_effect + common_factor + 0.3 * x - 0.6,
        "b": class_effect + common_factor,
        "c": class_effect + 0.3 * common_factor,
        "d": class_effect + 0.4 * x - g / 2,
        "e": -class_effect,
    }
    responses = {
        name: np.digitize(item_logits + rng.logistic(size=n_rows) / 1.5, [-0.3, 0.9][: LEVEL_COUNTS[name] - 1])
        for name, item_logits in logits.items()
    }
    items = {name: np.where(rng.random(n_rows) < 0.1, np.nan, values) for name, values in responses.items()}
    return pl.DataFrame(items, nan_to_null=True).cast(pl.Int64).with_columns(g=np.array(["u", "v"])[g], x=x)
