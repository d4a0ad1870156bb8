"""Decision trees, random forests and gradient boosting: training, prediction and Shapley values."""
