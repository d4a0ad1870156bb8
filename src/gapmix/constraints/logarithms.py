"""Constraints in which one column is the logarithm of another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from gapmix.constraints.base import Constraint, make_subsample_slice
from gapmix.constraints.thresholds import THRESHOLDS
from gapmix.data.column import Column
from gapmix.query.formula import ColumnReference, Formula, make_operation
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import BoolArray, FloatArray

_LOG_BASE_BY_FUNCTION = {"log": 1.0, "log10": np.log(10), "log2": np.log(2)}
_OFFSETS = (0.0, 1.0)
_SCREENING_ROWS = 60
_SCREENING_MATCHES_PER_MISMATCH = 4
_SCREENING_MATCH_MARGIN = 2
_ABSOLUTE_TOLERANCE = 2e-6  # The rounding error of a logarithm in float32.


@stored("logarithm", "function offset tolerance")
@dataclass(frozen=True, eq=False, kw_only=True)
class LogarithmConstraint(Constraint):
    """``target = function(input + offset)`` within `tolerance`, where `function` is "log", "log10" or "log2"."""

    function: str
    offset: float
    tolerance: float

    is_deterministic = True

    def validate_state(self) -> None:
        super().validate_state()
        require_invariant(self.function in _LOG_BASE_BY_FUNCTION, "a logarithm constraint has an unknown base")

    @property
    def is_enforceable(self) -> bool:
        """Always True, even if some training rows violate it, since nearly all unconstrained samples violate it."""
        return True

    def solve_for(self, variable: int, cells: FloatArray) -> FloatArray:
        log_base = _LOG_BASE_BY_FUNCTION[self.function]
        with np.errstate(all="ignore"):
            if variable == self.target:
                values = np.log(cells[self.inputs[0]] + self.offset) / log_base
            else:
                values = np.exp(cells[self.target] * log_base) - self.offset
        return np.where(np.isfinite(values), values, np.nan)

    def find_violations(self, cells: FloatArray) -> BoolArray:
        return np.abs(cells[self.target] - self.solve_for(self.target, cells)) > self.tolerance + _ABSOLUTE_TOLERANCE

    def to_formula(self) -> Formula:
        """Return the right-hand side as a formula whose column indices are variables."""
        argument = make_operation("+", ColumnReference(self.inputs[0]), self.offset)
        return make_operation("/", make_operation("log", argument), float(_LOG_BASE_BY_FUNCTION[self.function]))

    def format_text(self, columns: Sequence[Column]) -> str:
        input_name = columns[self.inputs[0]].name
        argument = f"{input_name} + {self.offset:g}" if self.offset else input_name
        return f"{columns[self.target].name} = {self.function}({argument})"


def detect_logarithms(cells: FloatArray, columns: Sequence[Column]) -> Iterator[LogarithmConstraint]:
    """Yield the logarithm constraints among the numeric `columns`, which are the first variables of `cells`."""
    subsample = cells[: len(columns), make_subsample_slice(cells.shape[1], _SCREENING_ROWS)]
    resolutions = np.array([column.coding.precision for column in columns])
    tolerances = np.where(resolutions < THRESHOLDS.max_logarithm_resolution, resolutions / 2, 0.0)
    for variable, (function, log_base), offset in product(range(len(columns)), _LOG_BASE_BY_FUNCTION.items(), _OFFSETS):
        arguments = subsample[variable] + offset
        logarithms = np.log(np.where(arguments > 0, arguments, np.nan)) / log_base
        # Integer logarithms, such as log(1) = 0, often match by coincidence, so they are excluded.
        errors = np.abs(subsample - np.where(logarithms % 1 > 0, logarithms, np.nan)) - tolerances[:, None]
        n_matches = np.count_nonzero(errors <= _ABSOLUTE_TOLERANCE, axis=1)
        n_mismatches = np.count_nonzero(errors > _ABSOLUTE_TOLERANCE, axis=1)
        is_candidate = n_matches > _SCREENING_MATCHES_PER_MISMATCH * n_mismatches + _SCREENING_MATCH_MARGIN
        for target in np.flatnonzero(is_candidate).tolist():
            constraint = LogarithmConstraint(
                target=target,
                inputs=(variable,),
                n_rows=0,
                function=function,
                offset=offset,
                tolerance=tolerances[target],
            )
            n_rows = int(np.isfinite(cells[target] + constraint.solve_for(target, cells)).sum())
            n_violations = int(constraint.find_violations(cells).sum())
            if (
                target != variable
                and n_rows >= THRESHOLDS.min_log_evidence
                and n_violations <= n_rows / THRESHOLDS.min_rows_per_logarithm_violation
            ):
                yield replace(constraint, n_rows=n_rows, n_violations=n_violations)
