"""Statistical thresholds of softmax regression."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SoftmaxThresholds:
    """Thresholds that affect the fitted model or its inference."""

    # Numeric columns with fewer nonzero cells than this fraction are scaled but not centered, so they stay sparse.
    max_sparse_density: float = 0.2
    # With fewer numeric columns, a dense table is always standardized.
    min_sparse_columns: int = 50
    # Standard errors factorize the dense Hessian, whose cost is cubic in the number of coefficients.
    max_inference_coefficients: int = 2000
    # One more Newton step moves the logits by about 1 under separation, and by about 0 at a finite maximum.
    min_separation_logit_change: float = 0.1
    # If every row's class has a higher fitted probability than this, separation is complete.
    complete_separation_probability: float = 0.99
    # Likewise if the total unpenalized loss is below this. Used when no Hessian is available.
    complete_separation_loss: float = 1e-3
    # A contrast diverges, or is not identified, if its relative component along such a direction exceeds rounding.
    separation_tolerance: float = 1e-3
    null_space_tolerance: float = 1e-6
    # `partial_fit` runs Adam on mini-batches of this size, with a rate that decays as 1 / sqrt(number of batches).
    partial_fit_batch_size: int = 32
    partial_fit_learning_rate: float = 0.25


SOFTMAX_THRESHOLDS = SoftmaxThresholds()
