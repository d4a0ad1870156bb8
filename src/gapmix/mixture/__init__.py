"""Mixtures: their families, latent structures, EM, model selection, prediction and summaries."""
