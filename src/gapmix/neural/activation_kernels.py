"""The fused bias and activation kernel of a dense layer."""

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import FloatArray


@noalloc_kernel
def apply_activation(activations: FloatArray, bias: FloatArray, lower_bound: float) -> None:
    """Add `bias` to each row in place and clip at `lower_bound`, which is 0 for ReLU and -inf for the identity."""
    for row in range(len(activations)):
        for neuron in range(len(bias)):
            value = activations[row, neuron] + bias[neuron]
            activations[row, neuron] = lower_bound if value < lower_bound else value
