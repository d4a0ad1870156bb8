"""Tests of `SurveyDesign`."""

import numpy as np

from gapmix.analysis.latent_class.survey_design import SurveyDesign


def test_compute_variance_treats_frequency_weights_as_repeated_rows():
    rng = np.random.default_rng(0)
    scores, counts, strata = rng.normal(size=(30, 2)), rng.integers(1, 5, 30), np.arange(30) % 3
    repeated = SurveyDesign.from_labels(np.ones(counts.sum()), has_sampling_weights=False, strata=strata.repeat(counts))
    weighted = SurveyDesign.from_labels(counts.astype(float), has_sampling_weights=False, strata=strata)
    expected = repeated.compute_variance(scores.repeat(counts, axis=0))
    np.testing.assert_allclose(weighted.compute_variance(scores), expected)
