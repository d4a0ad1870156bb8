"""Kernels for Markov chains of components.

Within a chunk, each unit occupies `lengths[unit]` consecutive rows from `first_rows[unit]`.

`matrices` has shape (n_starts, 1 + n_steps, n_components, n_components). Every row of the first matrix holds the
initial probabilities, and the last matrix applies to all remaining steps. If `odds_multipliers` (n_flat_components,
n_rows) is not empty, the matrix that leads into a row has its columns multiplied by them and its rows renormalized.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_kernel, noalloc_subkernel, subkernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, store_vector, sum_lanes
from gapmix.utils.typing import Array, FloatArray, IntArray

# Forward probabilities are rescaled only below this sum, because a division at every step would dominate the run time.
_RESCALE_THRESHOLD = 1e-30


@subkernel
def _pad_matrices(matrices: FloatArray, start: int) -> FloatArray:
    """Return one start's matrices and a scratch matrix, each with its transpose, with rows padded to the SIMD width."""
    n = matrices.shape[2]
    padded = np.zeros((matrices.shape[1] + 1, 2, n, -(-n // WIDTH) * WIDTH))
    for step in range(matrices.shape[1]):
        for i in range(n):
            for j in range(n):
                padded[step, 0, i, j] = padded[step, 1, j, i] = matrices[start, step, i, j]
    return padded


@noalloc_subkernel
def _select_matrix(padded: FloatArray, t: int, odds_multipliers: FloatArray, first_component: int, row: int) -> int:
    """Return the index in `padded` of the transition matrix into `row`, which is at time index `t` of its unit."""
    step = min(t, len(padded) - 2)
    return _write_row_matrix(padded, step, odds_multipliers, first_component, row) if len(odds_multipliers) else step


@noalloc_kernel
def _write_row_matrix(
    padded: FloatArray, step: int, odds_multipliers: FloatArray, first_component: int, row: int
) -> int:
    """Write the transition matrix into `row` to the scratch matrix of `padded`, and return that matrix's index."""
    scratch_index, n = len(padded) - 1, padded.shape[2]
    for i in range(n):
        mass = 0.0
        for j in range(n):
            mass += padded[step, 0, i, j] * odds_multipliers[first_component + j, row]
        for j in range(n):
            probability = padded[step, 0, i, j] * odds_multipliers[first_component + j, row] / mass + 1e-100
            padded[scratch_index, 0, i, j] = padded[scratch_index, 1, j, i] = probability
    return scratch_index


@kernel
def run_forward_backward(
    buffer: FloatArray,
    first_rows: IntArray,
    lengths: IntArray,
    weights: FloatArray,
    matrices: FloatArray,
    odds_multipliers: FloatArray,
    scores: FloatArray,
    transition_counts: FloatArray,
) -> None:
    """Run the forward-backward algorithm on each unit.

    On entry, `buffer` holds each row's densities normalized to sum to 1, and `scores` the logs of their sums. On exit,
    `buffer` holds the weighted posterior, and `scores` each unit's log-likelihood in its first row.
    `transition_counts`, which has the shape of `matrices`, receives the expected weight of each transition.
    """
    arrays = (buffer, first_rows, lengths, weights, matrices, odds_multipliers, scores, transition_counts)
    # A constant number of components lets the compiler unroll the inner loops.
    n = matrices.shape[2]
    if n == 2:
        _run_forward_backward(np.intp(2), arrays)
    elif n == 3:
        _run_forward_backward(np.intp(3), arrays)
    elif n == 4:
        _run_forward_backward(np.intp(4), arrays)
    else:
        _run_forward_backward(n, arrays)


@partial(subkernel, forceinline=True)
def _run_forward_backward(n: Any, arrays: tuple[Array, ...]) -> None:
    buffer, first_rows, lengths, weights, matrices, odds_multipliers, scores, transition_counts = arrays
    n_padded = -(-n // WIDTH) * WIDTH
    # `forward` and `densities` hold n values for each time index. Lanes that overlap the next time index are
    # multiplied by the zero padding of the matrices.
    forward = np.empty((lengths.max() + 1) * n + n_padded)
    densities = np.zeros(len(forward))
    scales = np.empty(lengths.max())
    backward, messages = np.zeros(n_padded), np.zeros(n_padded)
    for start in range(len(matrices)):
        first_component = start * n
        padded = _pad_matrices(matrices, start)
        counts = np.zeros((matrices.shape[1], n, n_padded))
        for i in range(n):
            forward[i] = 1.0 if i == 0 else 0.0
        for unit in range(len(first_rows)):
            first_row, length = first_rows[unit], lengths[unit]
            log_scale, mass = 0.0, 1.0
            for t in range(length):
                for j in range(n):
                    densities[np.uintp(t * n + j)] = buffer[np.uintp(first_component + j), np.uintp(first_row + t)]
                log_scale += scores[start, first_row + t]
                scores[start, first_row + t] = 0.0

            # Forward recursion.
            for t in range(length):
                step, offset = _select_matrix(padded, t, odds_multipliers, first_component, first_row + t), t * n
                mass = 0.0
                for block in range(0, n, WIDTH):
                    probabilities = broadcast_scalar(0.0)
                    for i in range(n):
                        probabilities += load_vector(padded, (step, 0, i, block)) * forward[np.uintp(offset + i)]
                    probabilities *= load_vector(densities, (offset + block,))
                    store_vector(forward, (offset + n + block,), probabilities)
                    mass += sum_lanes(probabilities)
                scales[t] = 1.0
                if mass < _RESCALE_THRESHOLD:
                    for j in range(n):
                        forward[offset + n + j] /= mass
                    scales[t], log_scale, mass = 1.0 / mass, log_scale + math.log(mass), 1.0
            scores[start, first_row] = log_scale + math.log(mass)

            # Backward recursion, which also writes the posterior and accumulates the transition counts.
            for j in range(n):
                backward[j] = weights[first_row] / mass
            for t in range(length - 1, -1, -1):
                step, offset = _select_matrix(padded, t, odds_multipliers, first_component, first_row + t), t * n
                count_step = min(t, len(counts) - 1)
                for block in range(0, n, WIDTH):
                    message = load_vector(backward, (block,)) * (load_vector(densities, (offset + block,)) * scales[t])
                    store_vector(messages, (block,), message)
                for j in range(n):
                    posterior = forward[np.uintp(offset + n + j)] * backward[j]
                    buffer[np.uintp(first_component + j), np.uintp(first_row + t)] = posterior
                for block in range(0, n, WIDTH):
                    message, probabilities = load_vector(messages, (block,)), broadcast_scalar(0.0)
                    for i in range(n):
                        probabilities += load_vector(padded, (step, 1, i, block)) * messages[i]
                        count = load_vector(padded, (step, 0, i, block)) * message * forward[np.uintp(offset + i)]
                        index = (count_step, i, block)
                        store_vector(counts, index, load_vector(counts, index) + count)
                    store_vector(backward, (block,), probabilities)

            # Clear the padding rows between this unit and the next.
            next_row = first_rows[unit + 1] if unit + 1 < len(first_rows) else buffer.shape[1]
            for row in range(first_row + length, next_row):
                scores[start, row] = 0.0
                for j in range(n):
                    buffer[first_component + j, row] = 0.0
        for step in range(len(counts)):
            for i in range(n):
                for j in range(n):
                    transition_counts[start, step, i, j] = counts[step, i, j]


@kernel
def run_viterbi(
    log_densities: FloatArray,
    first_rows: IntArray,
    lengths: IntArray,
    matrices: FloatArray,
    odds_multipliers: FloatArray,
    path: IntArray,
) -> None:
    """Write each unit's most probable sequence of components to `path`, given the `log_densities` of one start."""
    n = matrices.shape[2]
    padded = _pad_matrices(matrices, 0)
    backpointers = np.empty((lengths.max(), n), dtype=np.int32)
    path_scores, next_scores = np.empty(n), np.empty(n)
    for unit in range(len(first_rows)):
        for i in range(n):
            path_scores[i] = 1.0
        for t in range(lengths[unit]):
            row = first_rows[unit] + t
            step = _select_matrix(padded, t, odds_multipliers, 0, row)
            max_log_density = log_densities[0, row]
            for j in range(1, n):
                max_log_density = max(max_log_density, log_densities[j, row])
            max_score = 0.0
            for j in range(n):
                origin = 0
                for i in range(1, n):
                    if path_scores[i] * padded[step, 0, i, j] > path_scores[origin] * padded[step, 0, origin, j]:
                        origin = i
                backpointers[t, j] = origin
                next_scores[j] = (
                    path_scores[origin] * padded[step, 0, origin, j] * math.exp(log_densities[j, row] - max_log_density)
                )
                max_score = max(max_score, next_scores[j])
            for j in range(n):
                path_scores[j] = next_scores[j] / max_score
        component = path_scores.argmax()
        for t in range(lengths[unit] - 1, -1, -1):
            path[first_rows[unit] + t] = component
            component = backpointers[t, component]


@kernel
def sample_paths(
    uniforms: FloatArray,
    first_rows: IntArray,
    lengths: IntArray,
    matrices: FloatArray,
    odds_multipliers: FloatArray,
    path: IntArray,
) -> None:
    """Write a random sequence of components for each unit to `path`, using one of the `uniforms` for each row."""
    n = matrices.shape[2]
    padded = _pad_matrices(matrices, 0)
    for unit in range(len(first_rows)):
        component = 0
        for t in range(lengths[unit]):
            row = first_rows[unit] + t
            step = _select_matrix(padded, t, odds_multipliers, 0, row)
            remainder, origin, component = uniforms[row], component, 0
            while component < n - 1 and remainder >= padded[step, 0, origin, component]:
                remainder -= padded[step, 0, origin, component]
                component += 1
            path[row] = component
