"""Latent structures: the prior distribution of the rows' components."""
