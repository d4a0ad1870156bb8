"""Fit the structural regressions of a stepwise analysis, and collect their estimates and Wald tests."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product

import numpy as np
from scipy.special import chdtrc, fdtrc

from gapmix.analysis.latent_class.context import InferenceContext, ResultColumns
from gapmix.analysis.latent_class.first_step import BCHFirstStep, FirstStep, LikelihoodFirstStep, MLFirstStep
from gapmix.analysis.latent_class.intervals import compute_wald_intervals
from gapmix.analysis.latent_class.structural import (
    CategoricalOutcomeEquations,
    EstimatingEquations,
    MeanEquations,
    MembershipEquations,
    NormalOutcomeEquations,
    StructuralEstimate,
    fit_structural_model,
)
from gapmix.analysis.latent_class.thresholds import THRESHOLDS
from gapmix.analysis.latent_class.uncertainty import build_odds_ratio_columns
from gapmix.data.column import Column
from gapmix.data.encoding.terms import build_covariate_terms, get_term_names
from gapmix.distributions.formulas import compute_wald_columns, factorize_inverse_hessian
from gapmix.mixture.latent.covariates import compute_log_odds
from gapmix.utils.errors import InputError
from gapmix.utils.text import format_list
from gapmix.utils.typing import FloatArray

type ResultRow = dict[str, object]

_RANK_TOLERANCE = 1e-9


def _run_wald_test(estimate: StructuralEstimate, design_df: float) -> dict[str, float]:
    """Test that all of `estimate` is 0. With finite `design_df`, the p-value is that of the adjusted F test."""
    scales = estimate.std_errors + 1e-150
    correlation = estimate.covariance / scales / scales[:, None]
    z_scores = estimate.values / scales
    statistic = float(z_scores @ np.linalg.pinv(correlation, _RANK_TOLERANCE) @ z_scores)
    df = int(np.linalg.matrix_rank(correlation, rtol=_RANK_TOLERANCE))
    denominator_df = design_df - df + 1
    if denominator_df < 1 or df >= design_df > 1:
        return {"wald": np.nan, "df": df, "p_value": np.nan}
    if design_df == np.inf:
        p_value = chdtrc(df, statistic)
    else:
        p_value = fdtrc(df, denominator_df, statistic * denominator_df / design_df / max(df, 1))
    return {"wald": statistic, "df": df, "p_value": float(p_value)}


@dataclass(frozen=True)
class _OutcomeFit:
    """The regression of one outcome on the classes, with its coefficients on the standardized scale."""

    column: Column
    estimate: StructuralEstimate

    @cached_property
    def level_names(self) -> list[str | None]:
        """The names of the outcome's levels, or `[None]` for a numeric outcome."""
        return [str(level) for level in self.column.ordered_levels] or [None]

    def apply_contrasts(self, contrasts: FloatArray) -> StructuralEstimate:
        """Return `contrasts` of the predictors' coefficients for each level, on the outcome's original scale."""
        scale = 1.0 if self.column.levels else self.column.coding.scale
        return self.estimate.apply_contrasts(scale * np.kron(contrasts, np.eye(len(self.level_names))))


@dataclass(frozen=True, kw_only=True)
class StructuralAnalysis:
    """Runs structural regressions on a fixed measurement model, and accumulates the rows of the result tables.

    Attributes
    ----------
    context : InferenceContext
    assignment : {"modal", "proportional"}
    covariates : list of Column
    design_matrices : list of ndarray of shape (n_units, 1 + n_terms)
        The covariate terms of each imputed table. The intercept is 0 in units with a missing covariate.
    level : float
        The confidence level.
    """

    context: InferenceContext
    assignment: str
    covariates: list[Column]
    design_matrices: list[FloatArray]
    level: float
    mean_rows: list[ResultRow] = field(default_factory=list)
    test_rows: list[ResultRow] = field(default_factory=list)
    pair_rows: list[ResultRow] = field(default_factory=list)
    coefficient_rows: list[ResultRow] = field(default_factory=list)
    _first_steps: dict[str, FirstStep] = field(default_factory=dict)

    @cached_property
    def _term_names(self) -> list[tuple[str, str | None]]:
        """The (column, level) name of the intercept and of each covariate term."""
        return get_term_names(build_covariate_terms(self.covariates), self.covariates)

    def check_design_matrix(self) -> None:
        """Raise `InputError` if no unit has complete covariates, or if the covariates are collinear."""
        terms, weights = self.design_matrices[0], self.context.weights
        if not (weights * terms[:, 0]).any():
            raise InputError("Every row of covariates has a missing value. Drop a covariate, or set imputations.")
        null_directions = np.abs(factorize_inverse_hessian(terms.T * weights @ terms, 1e-10)[1])
        if null_directions.size:
            collinear_names = dict.fromkeys(
                name
                for (name, _), loadings in zip(self._term_names[1:], null_directions[1:], strict=True)
                if loadings.max() > 1e-6 * null_directions.max()
            )
            raise InputError(
                f"The covariates {format_list(collinear_names)} are collinear, so their effects are not identified. "
                "Drop one of them."
            )

    def _prepare_first_step(self, method: str) -> FirstStep:
        """Return the first step for `method`, which is built once because it caches the influence functions."""
        if method not in self._first_steps:
            if method == "ml":
                self._first_steps[method] = MLFirstStep(self.context, self.assignment)
            elif method == "bch":
                self._first_steps[method] = BCHFirstStep(self.context, self.assignment)
            else:
                self._first_steps[method] = LikelihoodFirstStep(self.context)
        return self._first_steps[method]

    def analyze_covariates(self, method: str, reference_class: int) -> ResultColumns:
        """Regress class membership on the covariates, record their Wald tests, and return the odds ratio columns."""
        n_classes, n_terms = self.context.n_classes, len(self._term_names)
        first_step = self._prepare_first_step(method)
        estimate = StructuralEstimate.from_imputations(
            [
                fit_structural_model(first_step, [MembershipEquations(terms, n_classes)], terms[:, 0])
                for terms in self.design_matrices
            ]
        )
        n_parameters = len(estimate.values)
        for name in dict.fromkeys(name for name, _ in self._term_names[1:]):
            is_tested = np.tile([term_column == name for term_column, _ in self._term_names], n_classes - 1)
            test = _run_wald_test(estimate.apply_contrasts(np.eye(n_parameters)[is_tested]), self.context.design.df)
            self.test_rows.append({"column": name, "role": "covariate", **test})

        # The log-odds are linear in the coefficients, so transforming the basis vectors gives the contrast matrix.
        basis_vectors = np.eye(n_parameters, n_classes * n_terms, n_terms).reshape(-1, n_classes, n_terms)
        contrasts = compute_log_odds(build_covariate_terms(self.covariates), basis_vectors, reference_class)
        log_odds = estimate.apply_contrasts(contrasts.reshape(n_parameters, -1).T)
        return build_odds_ratio_columns(
            self._term_names,
            log_odds.values.reshape(n_classes, -1),
            log_odds.std_errors.reshape(n_classes, -1),
            reference_class=reference_class,
            level=self.level,
            df=self.context.design.df,
        )

    def analyze_outcome(self, column: Column, cells: FloatArray, method: str, adjust: bool | str) -> None:
        """Regress one outcome on the classes, and record its means, tests and covariate coefficients."""
        if len(column.levels) > THRESHOLDS.max_outcome_levels:
            raise InputError(
                f"Outcome {column.name!r} has {len(column.levels):,} levels, but at most "
                f"{THRESHOLDS.max_outcome_levels} are supported. Merge rare levels."
            )
        design_matrices = self.design_matrices if adjust else [np.ones((len(cells), 1))]
        estimates = [self._fit_outcome(column, cells, terms, method, adjust) for terms in design_matrices]
        fit = _OutcomeFit(column, StructuralEstimate.from_imputations(estimates))
        self._record_class_means(fit)
        self._record_class_comparisons(fit)
        if adjust:
            self._record_covariate_coefficients(fit, by_class=adjust == "by_class")

    def _fit_outcome(
        self, column: Column, cells: FloatArray, terms: FloatArray, method: str, adjust: bool | str
    ) -> StructuralEstimate:
        n_units, n_classes = len(cells), self.context.n_classes
        observed_mask = (~np.isnan(cells)).astype(np.float64)[:, None]
        if column.levels:
            values = (cells[:, None] == np.add(column.level_order, 1)).astype(np.float64)
        else:
            values = np.nan_to_num((cells[:, None] - column.coding.center) / column.coding.scale)
        term_means = np.average(terms[:, 1:], axis=0, weights=self.context.weights * terms[:, 0])
        centered_terms = terms[:, None, 1:] - term_means
        class_indicators = np.broadcast_to(np.eye(n_classes), (n_units, n_classes, n_classes))
        if adjust == "by_class":
            centered_terms = (class_indicators[..., None] * centered_terms[:, None]).reshape(n_units, n_classes, -1)
        centered_terms = np.broadcast_to(centered_terms, (n_units, n_classes, centered_terms.shape[2]))
        predictors = np.concatenate([class_indicators, centered_terms], axis=2)

        first_step = self._prepare_first_step("bch" if column.levels and adjust else method)
        submodels: list[EstimatingEquations]
        if first_step.is_likelihood:
            equations_class = CategoricalOutcomeEquations if column.levels else NormalOutcomeEquations
            submodels = [equations_class(values, observed_mask, predictors), MembershipEquations(terms, n_classes)]
        else:
            submodels = [MeanEquations(values, observed_mask, predictors)]
        return fit_structural_model(first_step, submodels, terms[:, 0])

    def _record_class_means(self, fit: _OutcomeFit) -> None:
        estimate = fit.apply_contrasts(np.eye(self.context.n_classes))
        is_categorical = bool(fit.column.levels)
        means = estimate.values + (0.0 if is_categorical else fit.column.coding.center)
        std_errors = estimate.std_errors
        domains = np.where(is_categorical & (means > 0) & (means < 1), "probability", "real")
        bounds = compute_wald_intervals(domains, means, std_errors, self.level, self.context.design.df)
        if is_categorical:
            bounds = bounds.clip(0, 1)
        for index, (component, level_name) in enumerate(product(range(self.context.n_classes), fit.level_names)):
            self.mean_rows.append(
                {
                    "component": component,
                    "column": str(fit.column.name),
                    "level": level_name,
                    "mean": means[index],
                    "std_error": std_errors[index],
                    "low": bounds[0, index],
                    "high": bounds[1, index],
                }
            )

    def _record_class_comparisons(self, fit: _OutcomeFit) -> None:
        """Record the omnibus test of equal means, and the test for each pair of classes."""
        name, design_df = str(fit.column.name), self.context.design.df
        identity = np.eye(self.context.n_classes)
        omnibus_test = _run_wald_test(fit.apply_contrasts(identity[1:] - identity[0]), design_df)
        self.test_rows.append({"column": name, "role": "outcome", **omnibus_test})
        is_scalar = len(fit.level_names) <= 2
        for first, second in combinations(range(self.context.n_classes), 2):
            difference = fit.apply_contrasts(identity[[second]] - identity[first])
            self.pair_rows.append(
                {
                    "column": name,
                    "first": first,
                    "second": second,
                    "difference": difference.values[-1] if is_scalar else np.nan,
                    "std_error": difference.std_errors[-1] if is_scalar else np.nan,
                    **_run_wald_test(difference, design_df),
                }
            )

    def _record_covariate_coefficients(self, fit: _OutcomeFit, by_class: bool) -> None:
        n_classes = self.context.n_classes
        components: list[int | None] = list(range(n_classes)) if by_class else [None]
        scales = np.tile(build_covariate_terms(self.covariates).scales, len(components))
        estimate = fit.apply_contrasts(np.eye(len(scales), n_classes + len(scales), n_classes) / scales[:, None])
        wald_columns = compute_wald_columns(estimate.values, estimate.std_errors, self.level, df=self.context.design.df)
        term_labels = [name if level is None else f"{name}={level}" for name, level in self._term_names[1:]]
        for index, (component, term_label, level_name) in enumerate(product(components, term_labels, fit.level_names)):
            self.coefficient_rows.append(
                {
                    "component": component,
                    "column": str(fit.column.name),
                    "level": level_name,
                    "covariate": term_label,
                    "slope": estimate.values[index],
                    **{name: float(values[index]) for name, values in wald_columns.items()},
                }
            )
