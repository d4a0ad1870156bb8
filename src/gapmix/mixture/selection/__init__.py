"""Model selection: the number of classes, the covariance type, and the columns that the classes are based on."""
