"""Statistical defaults of the neural network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NetworkThresholds:
    """Defaults that affect the fitted network."""

    # batch_size="auto" gives small tables enough steps in an epoch, up to scikit-learn's default size of 200.
    batches_per_epoch: int = 20
    min_batch_size: int = 16
    max_batch_size: int = 200
    # n_iter_no_change="auto" is measured in steps, because an epoch of a small table makes little progress.
    steps_without_improvement: int = 300
    min_epochs_without_improvement: int = 2
    max_epochs_without_improvement: int = 30
    # The loss on fewer validation rows is too noisy for early stopping.
    min_validation_rows: int = 10
    # Small output weights make the initial class probabilities nearly uniform.
    output_weight_scale: float = 0.3
    # The running average of the parameters covers about the last 1 / `averaging_factor` of the steps.
    averaging_factor: int = 8


NETWORK_THRESHOLDS = NetworkThresholds()
