"""k-means: seeding, and Lloyd iterations on tables with missing values and categorical columns."""
