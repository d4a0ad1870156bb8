"""Missing-data patterns and tests, and the pooling of multiply imputed analyses."""
