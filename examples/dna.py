"""The probability of a DNA sequence under a product of categoricals, one for each position."""

import numpy as np

import gapmix as gm

# Synthetic sequences that resemble the TATA box.
SITES = ["TATAAA", "TATATA", "TATAAA", "TATAAT", "CATAAA", "TATTAA", "TACAAA", "TATAAG", "GATATA", "TTTAAA"]


def compute_probability(sequence):
    """Return the probability of `sequence`, in which N is any base."""
    model = gm.Mixture(1, prior_strength=0).fit([list(site) for site in SITES])
    return float(np.exp(model.score_samples([[None if base == "N" else base for base in sequence]])[0]))


if __name__ == "__main__":
    for sequence in ("TATAAA", "CATATG", "TATNNN"):
        print(f"P({sequence}) = {compute_probability(sequence):.5f}")
