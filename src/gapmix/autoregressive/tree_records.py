"""Named tuples of arrays that describe a conditional tree to the kernels."""

from typing import NamedTuple

from gapmix.utils.records import stored
from gapmix.utils.typing import Array, FloatArray, IntArray


class BinTerms(NamedTuple):
    """The regression term that each bin of each variable sets: a normal score, or the indicator of a level.

    Attributes
    ----------
    offsets : ndarray of shape (n_variables,)
        The index in `term_indices` and `term_values` of each variable's bin 0, which means a missing value.
    term_indices : ndarray of shape (n_total_bins,)
        The index, among its variable's terms, of the term that each bin sets.
    term_values : ndarray of shape (n_total_bins,)
        The value to which each bin sets its term.
    term_counts : ndarray of shape (n_variables,)
        The number of terms of each variable.
    """

    offsets: IntArray
    term_indices: IntArray
    term_values: FloatArray
    term_counts: IntArray


@stored(
    "histograms",
    owners="histogram_indices",
    starts="offsets",
    bins="bins",
    cumulative="cumulative_probabilities",
    parents="parents",
    backoffs="backoff_probabilities",
    sizes="row_counts",
)
class NodeHistograms(NamedTuple):
    """Sparse histograms of the target's bins in every leaf of a tree and in some of its internal nodes.

    Histogram 0 is the prior and has an entry for every bin. Every other histogram is smoothed by backing off to the
    histogram of an ancestor node, or to the prior.

    Attributes
    ----------
    histogram_indices : int32 ndarray of shape (n_nodes,)
        The histogram of each node, or of its nearest ancestor that has one.
    offsets : int32 ndarray of shape (n_histograms + 1,)
        The index of each histogram's first entry.
    bins : uint16 ndarray of shape (n_entries,)
        The bin of each entry, counted from 0.
    cumulative_probabilities : float32 ndarray of shape (n_entries,)
        The cumulative probability of each entry within its histogram.
    parents : int32 ndarray of shape (n_histograms,)
        The histogram to which each histogram backs off.
    backoff_probabilities : float32 ndarray of shape (n_histograms,)
        The probability of sampling from the parent histogram instead.
    row_counts : float32 ndarray of shape (n_histograms,)
        The number of training rows in each histogram.
    """

    histogram_indices: Array
    offsets: Array
    bins: Array
    cumulative_probabilities: Array
    parents: Array
    backoff_probabilities: Array
    row_counts: Array


@stored(
    "link_view", inputs="inputs", places="term_offsets", slopes="coefficients", starts="rank_offsets", ranks="ranks"
)
class TreeFeatureMap(NamedTuple):
    """The map from a row of bins to a tree's features: linear projections of all inputs, and ranks of the first ones.

    Attributes
    ----------
    inputs : ndarray of shape (n_inputs,)
        The input variables, in decreasing order of association with the target.
    term_offsets : ndarray of shape (n_inputs,)
        The row of `coefficients` at which each input's terms start.
    coefficients : ndarray of shape (n_terms + 1, N_PROJECTIONS)
        The coefficients of the projections. The last row is the intercept.
    rank_offsets : ndarray of shape (n_ranked_inputs,)
        The index in `ranks` at which each ranked input starts, or -1 if the input's bins are its ranks.
    ranks : uint16 ndarray
        The rank of each bin of the categorical inputs.
    """

    inputs: IntArray
    term_offsets: IntArray
    coefficients: FloatArray
    rank_offsets: IntArray
    ranks: Array
