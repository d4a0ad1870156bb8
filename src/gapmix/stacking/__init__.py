"""Stacked ensembles for `AutoClassifier` and `AutoRegressor`: candidates, stacking weights and conformal intervals."""
