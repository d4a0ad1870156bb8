"""Outlier handling: `OutlierFilter`, and the univariate and multivariate detectors that it combines."""
