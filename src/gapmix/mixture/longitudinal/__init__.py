"""Schema inference and sampling for the longitudinal models, `LatentTransition` and `GrowthMixture`."""
