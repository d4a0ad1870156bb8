"""Impute missing values: point imputations in `single`, and posterior draws for valid inference in `multiple`."""
