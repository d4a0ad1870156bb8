"""Deterministic map and reduce operations over threads and table partitions."""
