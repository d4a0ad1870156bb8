"""Multiple imputation by chained equations (MICE). Arrays hold a batch of chains on their first axis."""
