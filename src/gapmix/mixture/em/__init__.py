"""Expectation-maximization: the EM step, the driver that iterates it, initialization and multi-start search."""
