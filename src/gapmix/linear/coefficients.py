"""Transformations of fitted softmax coefficients, which have shape (n_inputs, n_classes)."""

import numpy as np

from gapmix.data.column_types import NUMBERS
from gapmix.linear.design import INTERCEPT_INPUT
from gapmix.linear.inputs import LinearInputEncoder
from gapmix.utils.typing import FloatArray, IntArray


def unscale_coefficients(encoder: LinearInputEncoder, coefficients: FloatArray) -> FloatArray:
    """Convert coefficients of the standardized inputs to coefficients of the columns in their original units."""
    raw_coefficients = coefficients.copy()
    term_coefficients, intercept_shift = encoder.terms.unscale_coefficients(raw_coefficients[: encoder.level_offset].T)
    raw_coefficients[: encoder.level_offset] = term_coefficients.T
    raw_coefficients[INTERCEPT_INPUT] += intercept_shift
    return raw_coefficients


def center_level_coefficients(encoder: LinearInputEncoder, coefficients: FloatArray) -> None:
    """Center, in place, the level coefficients of each categorical column that had no missing values.

    Without a penalty they are identified only up to a constant. After centering, a missing or unseen level, which is
    encoded as all zeros, gets the frequency-weighted mean effect.
    """
    for column, inputs in encoder.list_categorical_inputs():
        if not column.missing_fraction:
            mean_effect = column.coding.frequencies @ coefficients[inputs]
            coefficients[inputs] -= mean_effect
            coefficients[INTERCEPT_INPUT] += mean_effect


def compute_linear_shapley_values(
    encoder: LinearInputEncoder, coefficients: FloatArray, feature_matrix: FloatArray, outputs: IntArray
) -> FloatArray:
    """Return the Shapley values of logit ``outputs[row]``, or of that class's log-odds if there are two classes.

    `feature_matrix` holds the numeric columns and then the level codes. The result has shape (n_rows, n_features + 1),
    and its last column is the baseline: the mean logit of the training rows.
    """
    raw_coefficients = unscale_coefficients(encoder, coefficients)
    if raw_coefficients.shape[1] == 2:
        raw_coefficients = raw_coefficients - raw_coefficients[:, ::-1]
    n_numeric, indicator_columns = encoder.n_numeric, encoder.indicator_columns
    shapley_values = np.zeros((len(feature_matrix), feature_matrix.shape[1] + 1))

    means = encoder.terms.fill_values[:n_numeric]
    is_missing = np.isnan(feature_matrix[:, :n_numeric])
    deviations = np.where(is_missing, 0.0, feature_matrix[:, :n_numeric] - means)
    shapley_values[:, :n_numeric] = deviations * raw_coefficients[:n_numeric].T[outputs]

    numeric_columns = encoder.schema.get_block_columns(NUMBERS)
    missing_rates = np.array([numeric_columns[index].missing_fraction for index in indicator_columns])
    indicator_coefficients = raw_coefficients[n_numeric : encoder.level_offset].T[outputs]
    shapley_values[:, indicator_columns] += (is_missing[:, indicator_columns] - missing_rates) * indicator_coefficients
    term_means = np.append(means, missing_rates)
    baseline = raw_coefficients[INTERCEPT_INPUT] + term_means @ raw_coefficients[: encoder.level_offset]

    for feature, (column, inputs) in enumerate(encoder.list_categorical_inputs(), start=n_numeric):
        effects = np.vstack([np.zeros(raw_coefficients.shape[1]), raw_coefficients[inputs]])  # code 0 is missing
        mean_effect = (1 - column.missing_fraction) * column.coding.frequencies @ effects[1:]
        shapley_values[:, feature] = (effects - mean_effect)[feature_matrix[:, feature].astype(np.intp), outputs]
        baseline = baseline + mean_effect
    shapley_values[:, -1] = baseline[outputs]
    return shapley_values
