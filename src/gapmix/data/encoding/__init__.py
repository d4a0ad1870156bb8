"""Encode tables as the compact arrays that kernels read, and decode model output back to tables."""
