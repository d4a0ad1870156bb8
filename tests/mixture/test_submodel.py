"""Tests of the class-level contract of submodels."""

import numpy as np
import pytest

from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.families import registry
from gapmix.mixture.families.categorical import CategoricalFamily, CategoricalParameters
from gapmix.mixture.families.diagonal import DiagonalGaussian, TiedDiagonalGaussian
from gapmix.mixture.families.full import FullGaussian
from gapmix.mixture.families.missingness import MissingnessFamily
from gapmix.mixture.latent.mixing_weights import ConstantMixing
from tests.helpers import make_mixed_table, make_problem, make_starts


@pytest.mark.parametrize(
    "base", [CategoricalFamily, MissingnessFamily, DiagonalGaussian, TiedDiagonalGaussian, FullGaussian, ConstantMixing]
)
def test_is_replayable_is_not_inherited(base):
    class Subclass(base):
        pass

    class OptedInSubclass(Subclass, replayable=True):
        pass

    assert base.is_replayable
    assert not Subclass.is_replayable
    assert OptedInSubclass.is_replayable


def test_run_em_applies_numpy_arithmetic_of_replayable_family_subclass(monkeypatch):
    class ShrunkenFamily(CategoricalFamily):
        def run_m_step(self, statistics, previous):
            (probabilities,) = super().run_m_step(statistics, previous)
            return CategoricalParameters(0.9 * probabilities + 0.1 * self.frequencies)

    monkeypatch.setitem(registry.FAMILIES, "levels", ShrunkenFamily)
    problem = make_problem(make_mixed_table()[0].select("c0", "c1", "c2", "c3"), "categorical")
    result = run_em(problem, make_starts(problem, 8), StoppingCriteria(50, 0.0, accelerate=False))
    lower_bounds = 0.1 * problem.model.families["levels"].frequencies
    assert (result.parameters["levels"].probabilities >= lower_bounds).all()
    np.testing.assert_allclose(result.objective, problem.run_e_step(result.parameters).objective)


@pytest.mark.parametrize(
    ("covariance_type", "expected"),
    [("diag", {"numbers": 5.0}), ("full", {"numbers": 11.6})],
)
def test_budget_weight_keeps_released_values(covariance_type, expected):
    """These weights determine the number of EM starts, so changing one can change the selected model."""
    model = make_problem(*make_mixed_table()[:2], covariance_type).model
    weights = {name: submodel.budget_weight for name, submodel in model.submodels.items()}
    assert weights == pytest.approx({"latent": 5.0, "levels": 2.6, "count": 2.0} | expected)
