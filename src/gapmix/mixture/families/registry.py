"""The family that models each type of block. A block type that is not listed here cannot be fitted."""

from collections.abc import Callable
from functools import partial

from gapmix.data.column_types import CENSORED, LEVELS, MISSING, MULTINOMIAL, NUMBERS
from gapmix.data.schema.dependencies import ASSOCIATED, DIRECT_EFFECTS
from gapmix.mixture.families.associated import AssociatedFamily
from gapmix.mixture.families.categorical import CategoricalFamily
from gapmix.mixture.families.censored import CensoredGaussian, TiedCensoredGaussian
from gapmix.mixture.families.diagonal import DiagonalGaussian, TiedDiagonalGaussian
from gapmix.mixture.families.direct_effects import DirectEffectFamily
from gapmix.mixture.families.family import ErasedFamily
from gapmix.mixture.families.full import FullGaussian
from gapmix.mixture.families.glm_curves import BinaryCurves, CountCurves
from gapmix.mixture.families.missingness import MissingnessFamily
from gapmix.mixture.families.multinomial import MultinomialFamily
from gapmix.mixture.families.negative_binomial import NegativeBinomialFamily
from gapmix.mixture.families.normal_curves import NormalCurves
from gapmix.mixture.families.ordinal import OrdinalFamily
from gapmix.mixture.families.poisson import PoissonFamily

type FamilyFactory = Callable[..., ErasedFamily]

# The family of the continuous columns, keyed by covariance type.
GAUSSIAN_FAMILIES: dict[str, FamilyFactory] = {
    "full": partial(FullGaussian, has_shared_variance=False),
    "tied": partial(FullGaussian, has_shared_variance=True),
    "diag": partial(DiagonalGaussian, has_shared_variance=False),
    "tied_diag": partial(TiedDiagonalGaussian, has_shared_variance=False),
    "spherical": partial(DiagonalGaussian, has_shared_variance=True),
}
TIED_COVARIANCE_TYPES = ("tied", "tied_diag")  # All components have the same variances.

# The other families, keyed by block type.
FAMILIES: dict[str, FamilyFactory] = {
    LEVELS: CategoricalFamily,
    "ordinal": OrdinalFamily,
    CENSORED: partial(CensoredGaussian, has_shared_variance=False),
    "count": PoissonFamily,
    "negative_binomial": NegativeBinomialFamily,
    MULTINOMIAL: MultinomialFamily,
    MISSING: MissingnessFamily,
}
DEPENDENCY_FAMILIES: dict[str, FamilyFactory] = {ASSOCIATED: AssociatedFamily, DIRECT_EFFECTS: DirectEffectFamily}
CURVE_FAMILIES: dict[str, FamilyFactory] = {
    "normal_curve": NormalCurves,
    "binary_curve": BinaryCurves,
    "count_curve": CountCurves,
}


def get_family_factories(covariance_type: str) -> dict[str, FamilyFactory]:
    """Return the constructor of the family for each block type, given `covariance_type`."""
    factories = FAMILIES | DEPENDENCY_FAMILIES | CURVE_FAMILIES | {NUMBERS: GAUSSIAN_FAMILIES[covariance_type]}
    if covariance_type in TIED_COVARIANCE_TYPES:
        factories[CENSORED] = partial(TiedCensoredGaussian, has_shared_variance=False)
    return factories
