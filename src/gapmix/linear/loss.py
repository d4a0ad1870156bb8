"""The softmax loss and its gradient, on row-major logits.

*Logits* have shape (n_rows, n_classes). The softmax kernels read *padded scores*: the transposed logits, with the row
axis padded to a multiple of the SIMD width.
"""

import numpy as np

from gapmix.jit.alignment import pad_to_vector_width
from gapmix.jit.softmax_kernels import compute_cross_entropy
from gapmix.utils.typing import Array, FloatArray


def to_padded_scores(logits: FloatArray) -> FloatArray:
    """Return `logits` transposed, with zero columns appended up to a multiple of the SIMD width."""
    scores = np.zeros((logits.shape[1], pad_to_vector_width(len(logits))))
    scores[:, : len(logits)] = logits.T
    return scores


def compute_softmax_loss(logits: FloatArray, targets: Array, weights: FloatArray) -> float:
    """Return the weighted cross-entropy of the class indices `targets`, and overwrite `logits` with its gradient."""
    scores = to_padded_scores(logits)
    loss = compute_cross_entropy(scores, targets, weights)
    logits[:] = scores[:, : len(logits)].T
    return loss
