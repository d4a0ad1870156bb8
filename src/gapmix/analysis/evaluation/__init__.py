"""Cross-validation of classifiers and regressors, with metrics, feature importance and leakage detection."""
