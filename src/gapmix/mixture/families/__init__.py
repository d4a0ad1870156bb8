"""Families: each models one block of columns, for all components of a batch of EM starts."""
