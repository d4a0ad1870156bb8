"""Inference from fitted latent class models: fit statistics, standard errors, diagnostics and stepwise estimation."""
