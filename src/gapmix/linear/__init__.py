"""Linear models: softmax regression, and the Newton and ridge solvers that other packages share."""
