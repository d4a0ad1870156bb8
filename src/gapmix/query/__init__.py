"""Probability queries: parsing, and evaluation under a fitted density in closed form or by sampling."""
