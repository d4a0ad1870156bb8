"""Load the published latent class results from Mplus and R."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

_DIRECTORY = Path(os.environ.get("GAPMIX_DATA", "")) / "classes"
_REFERENCE_PATH = _DIRECTORY / "reference.json"
_SPURIOUS_MODEL = "chemistry_varying_full_K2"  # the published optimum has a class of 7 rows

REFERENCE = json.loads(_REFERENCE_PATH.read_text()) if _REFERENCE_PATH.exists() else {}


def parametrize_references(*sections, required_key=None):
    """Parametrize `section` and `name` over the models in `sections`, except those whose `required_key` is empty."""
    cases = [
        (section, name)
        for section in sections
        for name, entry in REFERENCE.get(section, {}).items()
        if name != _SPURIOUS_MODEL and entry.get(required_key, True)
    ]
    return pytest.mark.parametrize(("section", "name"), cases)


def load_reference_table(entry):
    table = pd.read_csv(_DIRECTORY / entry["file"])
    return table.query(entry["rows"]) if entry.get("rows") else table


def assert_same_fit(model, entry):
    assert model.n_parameters_ == entry["n_params"]
    assert -0.01 < model.log_likelihood_ - entry["loglik"] < 0.05
