"""A multilayer perceptron with ReLU layers and one softmax head for each target, trained with Adam."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.linear.adam_kernels import AVERAGED_PARAMETERS, N_STATE_ROWS, PARAMETERS, apply_adam_update
from gapmix.linear.design import PADDING_INPUT, BlockDesignMatrix
from gapmix.linear.loss import compute_softmax_loss
from gapmix.neural.activation_kernels import apply_activation
from gapmix.neural.thresholds import NETWORK_THRESHOLDS
from gapmix.parallel.threads import make_slices, map_in_threads, raise_if_cancelled
from gapmix.utils.progress import report_progress
from gapmix.utils.typing import FloatArray, IntArray

_ROWS_PER_TASK = 512


class OutputHead(NamedTuple):
    """One target's term of the loss: the slice of its logits, and each row's class index and weight."""

    logits: slice
    targets: IntArray
    weights: FloatArray


@dataclass(frozen=True)
class NetworkArchitecture:
    """The layer shapes of a network whose parameters are stored in one flat array.

    Each layer is a matrix whose last row is the bias. The first layer is padded to a multiple of the SIMD width with
    neurons that stay inactive. `layer_sizes` lists the hidden layers and then the output layer.
    """

    n_inputs: int
    layer_sizes: Sequence[int]

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's matrix."""
        widths = [pad_to_vector_width(self.layer_sizes[0]), *self.layer_sizes[1:]]
        return [(self.n_inputs, widths[0]), *((n_in + 1, n_out) for n_in, n_out in pairwise(widths))]

    @property
    def n_parameters(self) -> int:
        """The length of the flat parameter array."""
        return sum(map(math.prod, self.layer_shapes))

    def unpack_layers(self, parameters: FloatArray) -> list[FloatArray]:
        """Return each layer's matrix as a view of the flat array `parameters`."""
        shapes = self.layer_shapes
        bounds = pairwise([0, *accumulate(map(math.prod, shapes))])
        return [parameters[start:stop].reshape(shape) for (start, stop), shape in zip(bounds, shapes, strict=True)]

    def initialize_parameters(self, inputs_per_row: float, rng: np.random.Generator) -> FloatArray:
        """Sample normal weights with variance ``1 / fan_in``. The first layer's fan-in is `inputs_per_row`."""
        parameters = np.zeros(self.n_parameters)
        layers = self.unpack_layers(parameters)
        fan_ins = [inputs_per_row, *self.layer_sizes[:-1]]
        for layer, n_neurons, fan_in in zip(layers, self.layer_sizes, fan_ins, strict=True):
            layer[:-1, :n_neurons] = rng.standard_normal((len(layer) - 1, n_neurons)) / math.sqrt(fan_in)
        layers[0][PADDING_INPUT] = 0.0
        if len(layers) > 1:
            layers[1][self.layer_sizes[0] : -1] = 0.0  # the outgoing weights of the padding neurons
            layers[-1] *= NETWORK_THRESHOLDS.output_weight_scale
        return parameters


def run_forward_pass(
    layers: Sequence[FloatArray], design: BlockDesignMatrix, rows: slice | IntArray
) -> list[FloatArray]:
    """Return each layer's activations for `rows`. The last entry holds the logits."""
    activations = [design.multiply_weights(rows, layers[0])]
    for previous_layer, layer in pairwise(layers):
        apply_activation(activations[-1], previous_layer[-1], 0.0)
        activations.append(activations[-1] @ layer[:-1])
    apply_activation(activations[-1], layers[-1][-1], -math.inf)
    return activations


def _compute_loss(logits: FloatArray, heads: Sequence[OutputHead], rows: IntArray, scale: float) -> float:
    """Return `scale` times the cross-entropy summed over `heads`, and overwrite `logits` with its gradient."""
    return sum(
        compute_softmax_loss(logits[:, head.logits], head.targets[rows], head.weights[rows] * scale) for head in heads
    )


def run_backward_pass(
    layers: Sequence[FloatArray],
    design: BlockDesignMatrix,
    heads: Sequence[OutputHead],
    rows: IntArray,
    scale: float,
    gradients: Sequence[FloatArray],
) -> float:
    """Return `scale` times the loss of `rows`, and add its gradient for each layer to `gradients`."""
    *hidden_activations, deltas = run_forward_pass(layers, design, rows)
    loss = _compute_loss(deltas, heads, rows, scale)
    for layer, gradient, activations in zip(layers[:0:-1], gradients[:0:-1], hidden_activations[::-1], strict=True):
        gradient[:-1] += activations.T @ deltas
        gradient[-1] += deltas.sum(axis=0)
        deltas = deltas @ layer[:-1].T
        deltas *= activations > 0
    design.add_gradient(rows, deltas, gradients[0])
    return loss


class NetworkTrainingParams(NamedTuple):
    """The resolved training parameters of `NeuralNetClassifier`."""

    alpha: float
    learning_rate: float
    batch_size: int
    max_epochs: int
    n_iter_no_change: int
    tol: float


class NetworkTrainingResult(NamedTuple):
    """The parameters of the best epoch, the losses of every epoch, and whether training stopped before the limit."""

    parameters: FloatArray
    training_losses: list[float]
    validation_losses: list[float]
    converged: bool


def train_network(
    architecture: NetworkArchitecture,
    design: BlockDesignMatrix,
    heads: Sequence[OutputHead],
    training_rows: IntArray,
    validation_rows: IntArray,
    params: NetworkTrainingParams,
    rng: np.random.Generator,
) -> NetworkTrainingResult:
    """Train with early stopping on the loss of `validation_rows`, or on the training loss if there are none.

    The validation loss and the result use a running average of the parameters, which is less noisy than the iterates.
    """
    state = allocate_aligned(N_STATE_ROWS, architecture.n_parameters)
    gradient = allocate_aligned(architecture.n_parameters)
    state[:] = 0.0
    gradient[:] = 0.0
    state[PARAMETERS] = state[AVERAGED_PARAMETERS] = architecture.initialize_parameters(design.cells_per_row, rng)
    penalties = np.full(architecture.n_parameters, params.alpha / params.batch_size)
    for layer_penalties in architecture.unpack_layers(penalties):
        layer_penalties[-1] = 0.0  # biases are not penalized
    layers = architecture.unpack_layers(state[PARAMETERS])
    averaged_layers = architecture.unpack_layers(state[AVERAGED_PARAMETERS])
    layer_gradients = architecture.unpack_layers(gradient)
    row_weights = np.max([head.weights for head in heads], axis=0)
    batch_scale = 1 / (params.batch_size * row_weights[training_rows].mean())

    def compute_validation_loss(chunk: slice) -> float:
        rows = validation_rows[chunk]
        logits = run_forward_pass(averaged_layers, design, rows)[-1]
        return _compute_loss(logits, heads, rows, 1 / row_weights[validation_rows].sum())

    result = NetworkTrainingResult(
        state[AVERAGED_PARAMETERS].copy(), training_losses=[], validation_losses=[], converged=False
    )
    best_loss = math.inf
    epochs_without_improvement = 0
    step = 0
    for epoch in range(params.max_epochs):
        order = rng.permutation(training_rows)
        epoch_loss = 0.0
        for batch in make_slices(len(order), params.batch_size):
            raise_if_cancelled()
            report_progress(f"epoch {epoch + 1}")
            step += 1
            epoch_loss += run_backward_pass(layers, design, heads, order[batch], batch_scale, layer_gradients)
            averaging_rate = min(1.0, NETWORK_THRESHOLDS.averaging_factor / step)
            apply_adam_update(state, gradient, penalties, params.learning_rate, step, averaging_rate)
        loss = epoch_loss * params.batch_size / len(training_rows)
        result.training_losses.append(loss)
        if len(validation_rows):
            loss = sum(map_in_threads(compute_validation_loss, make_slices(len(validation_rows), _ROWS_PER_TASK)))
            result.validation_losses.append(loss)
        epochs_without_improvement = 0 if loss < best_loss - params.tol else epochs_without_improvement + 1
        if loss < best_loss:
            best_loss = loss
            result.parameters[:] = state[AVERAGED_PARAMETERS]
        if epochs_without_improvement >= params.n_iter_no_change:
            return result._replace(converged=True)
    return result
