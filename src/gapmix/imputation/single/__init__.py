"""Single imputation: one point prediction for each missing value."""
