import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def complete_penguins(penguins):
    return penguins.drop_nulls().to_pandas()


@pytest.fixture(scope="session")
def incomplete_penguins(complete_penguins):
    return complete_penguins.mask(np.random.default_rng(0).random(complete_penguins.shape) < 0.2)


@pytest.fixture(scope="session")
def children():
    """Growth data in which bmi is derived, and the puberty stage is never recorded up to age 8."""
    rng = np.random.default_rng(0)
    age = rng.uniform(1, 19, 600).round(1)
    height = (75 + 6 * age + rng.normal(0, 6, 600)).round(1)
    weight = (np.exp(rng.normal(2.85, 0.1, 600)) * (height / 100) ** 2).round(1)
    stage = np.char.add("G", (1 + np.digitize(age + rng.logistic(0, 0.7, 600), [11, 13, 14, 16])).astype(str))
    table = pd.DataFrame({"age": age, "hgt": height, "wgt": weight, "stage": stage})
    table = table.mask(rng.random((600, 4)) < [0, 0.15, 0.15, 0.2])
    return table.assign(stage=table["stage"].where(age > 8), bmi=(table["wgt"] / (table["hgt"] / 100) ** 2).round(2))
