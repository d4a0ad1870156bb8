"""Compare fitted mixtures with the optima found by the R packages poLCA, mclust and norm."""

import numpy as np
import pytest

import gapmix as gm
from tests.helpers import COVARIANCE_TYPES

LATENT_CLASS_CASES = [
    *(f"carcinoma_K{k}" for k in (2, 3, 4)),
    *(f"{name}_K{k}" for name in ("values", "house_votes_84", "election") for k in (2, 3)),
    *(f"election_K{k}_complete_cases" for k in (2, 3)),
]
GAUSSIAN_CASES = [
    f"{name}_{covariance_type}" for name in ("faithful_K2", "iris_K3") for covariance_type in COVARIANCE_TYPES
]


def fit_reference_case(case, data_directory, column_type, seed):
    """Return the maximum likelihood mixture for a reference `case`, and its table."""
    table = gm.read_table(data_directory / case["file"]).select(case["columns"])
    if case.get("rows_used") == "rows with every item observed":
        table = table.drop_nulls()
    model = gm.Mixture(
        case.get("K", 1),
        covariance_type=case.get("covariance_type", "full"),
        column_types=column_type,
        prior_strength=0,
        random_state=seed,
    )
    return model.fit(table), table


def test_cases_cover_reference_file(reference):
    without_covariates = {name for name, case in reference["latent_class"].items() if not case["covariates"]}
    assert set(LATENT_CLASS_CASES) == without_covariates
    assert set(GAUSSIAN_CASES) == set(reference["gaussian_mixture"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not identified:gapmix.GapmixWarning")  # Applies to values_K3.
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", LATENT_CLASS_CASES + GAUSSIAN_CASES)
def test_fit_finds_reference_optimum(reference, data_directory, name, seed):
    case = (reference["latent_class"] | reference["gaussian_mixture"])[name]
    model, table = fit_reference_case(
        case, data_directory, "numeric" if name in GAUSSIAN_CASES else "categorical", seed
    )
    assert model.log_likelihood_ == pytest.approx(case["loglik"], abs=0.002)
    assert model.n_parameters_ == case["n_params"]
    assert model.bic(table) == pytest.approx(case["bic"], abs=0.004)
    assert not model.starts_["collapsed"][0]
    if name in GAUSSIAN_CASES:
        np.testing.assert_allclose(model.means_, case["means"], rtol=1e-3)


def test_fit_one_gaussian_with_missing_values_matches_norm(reference, data_directory):
    case = reference["mvn_missing"]["airquality"]
    model, _ = fit_reference_case(case, data_directory, "numeric", seed=0)
    assert model.log_likelihood_ == pytest.approx(case["loglik"], abs=1e-6)
    assert model.n_parameters_ == 14
    np.testing.assert_allclose(model.means_[0], case["mean"], rtol=1e-5)
    np.testing.assert_allclose(model.covariances_[0], case["covariance"], rtol=1e-4)
