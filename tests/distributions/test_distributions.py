import numpy as np
import pytest
from scipy import integrate, stats

import gapmix as gm
from gapmix.distributions import Beta, Categorical, Dirichlet
from gapmix.distributions.formulas import sample_standard_normal
from gapmix.distributions.sampling_kernels import transform_to_normal


def test_categorical_accepts_probabilities_weights_or_logits():
    for distribution in (
        Categorical([0.25, 0, 0.75]),
        Categorical(weights=[2, 0, 6]),
        Categorical(logits=[1000, -np.inf, 1000 + np.log(3)]),
    ):
        np.testing.assert_allclose(distribution.probabilities, [0.25, 0, 0.75])
        np.testing.assert_allclose(distribution.log_probability([2, 1]), [np.log(0.75), -np.inf])
        np.testing.assert_allclose(
            np.bincount(distribution.sample(40_000, random_state=0)) / 40_000, [0.25, 0, 0.75], atol=0.01
        )
    assert Categorical(logits=[0, -2000]).log_probability(1) == -2000


def test_categorical_estimates_match_closed_form_and_naive_bayes():
    data = [0, 0, 0, 2, np.nan, 1, 2]
    np.testing.assert_allclose(Categorical.mle(data, 4).probabilities, np.array([3, 1, 2, 0]) / 6)
    np.testing.assert_allclose(Categorical.map(data, 2, 4).probabilities, np.array([4, 2, 3, 1]) / 10)
    model = gm.NaiveBayes(alpha=2.5).fit(np.array(data)[:, None], np.zeros(7))
    np.testing.assert_allclose(np.exp(model.feature_log_prob_[0][0]), Categorical.map(data, 3.5).probabilities)


def test_mode_handles_concentration_below_one():
    np.testing.assert_allclose(Categorical.map([0, 0, 1], 0.5).probabilities, [0.75, 0.25])
    with pytest.warns(gm.GapmixWarning, match="unbounded"):
        np.testing.assert_allclose(Categorical.map([0, 0, 1], 0.5, 3).probabilities, [0.75, 0.25, 0])
    with pytest.warns(gm.GapmixWarning, match="unbounded"):
        assert Beta(1, 0.5).mode == 1
    for distribution in (Beta(0.5, 0.5), Beta(1, 1)):
        with pytest.raises(gm.InputError, match="no single mode"):
            _ = distribution.mode


@pytest.mark.parametrize(
    ("update", "likelihood"),
    [
        (lambda prior: prior.update_bernoulli([1, 0, 1, True]), lambda p: p**3 * (1 - p)),
        (lambda prior: prior.update_binomial([3, 0], [5, 2]), lambda p: stats.binom.pmf([3, 0], [5, 2], p).prod()),
        (
            lambda prior: prior.update_geometric([4]).update_geometric([1, 2]),
            lambda p: stats.geom.pmf([4, 1, 2], p).prod(),
        ),
    ],
)
def test_beta_updates_match_numerical_integration(update, likelihood):
    def integrate_posterior(f, upper=1):
        return integrate.quad(lambda p: f(p) * likelihood(p) * stats.beta.pdf(p, 2, 3), 0, upper)[0]

    posterior, evidence = update(Beta(2, 3)), integrate_posterior(lambda p: 1)
    assert posterior.log_marginal_likelihood == pytest.approx(np.log(evidence))
    assert posterior.mean == pytest.approx(integrate_posterior(lambda p: p) / evidence) == posterior.predictive()
    assert posterior.predictive(2, 6) == pytest.approx(
        integrate_posterior(lambda p: stats.binom.pmf(2, 6, p)) / evidence
    )
    assert posterior.predictive_geometric(3) == pytest.approx(
        integrate_posterior(lambda p: stats.geom.pmf(3, p)) / evidence
    )
    assert [integrate_posterior(lambda p: 1, bound) / evidence for bound in posterior.interval(0.9)] == pytest.approx(
        [0.05, 0.95]
    )
    grid = np.linspace(0, 1, 100_001)
    assert posterior.mode == pytest.approx(grid[posterior.log_density(grid).argmax()], abs=1e-4)
    assert stats.kstest(posterior.sample(5000, random_state=0), stats.beta(posterior.a, posterior.b).cdf).pvalue > 0.001


def test_dirichlet_matches_scipy():
    prior, counts = Dirichlet([0.5, 2, 3]), [4, 0, 2]
    posterior, exact = prior.update_multinomial(counts), stats.dirichlet([4.5, 2, 5])
    assert posterior.log_marginal_likelihood == pytest.approx(
        stats.dirichlet_multinomial.logpmf(counts, [0.5, 2, 3], 6)
    )
    assert prior.update_categorical([0, 0, 2, 0, 2, 0]).log_marginal_likelihood == pytest.approx(
        posterior.log_marginal_likelihood - np.log(15)
    )
    assert posterior.predictive([1, 1, 0]) == pytest.approx(stats.dirichlet_multinomial.pmf([1, 1, 0], [4.5, 2, 5], 2))
    assert posterior.log_density([0.2, 0.3, 0.5]) == pytest.approx(exact.logpdf([0.2, 0.3, 0.5]))
    np.testing.assert_allclose([posterior.mean, posterior.variance], [exact.mean(), exact.var()])
    np.testing.assert_allclose(
        np.quantile(posterior.sample(50_000, random_state=0), [0.025, 0.975], axis=0).T, posterior.interval(), atol=0.01
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: Categorical([1, 2]), lambda: Categorical(), lambda: Categorical(weights=[0, 0]),
        lambda: Categorical([0.5, 0.5]).log_probability(-1), lambda: Dirichlet([1, 0]),
        lambda: Dirichlet([1, 1]).update_categorical([2]), lambda: Beta().update_binomial(3, 2),
        lambda: Beta().update_geometric([0]), lambda: Beta().update_bernoulli([0.5]),
    ],
)  # fmt: skip
def test_distributions_reject_invalid_arguments(call):
    with pytest.raises(gm.InputError):
        call()


def test_sample_standard_normal_matches_box_muller_and_is_independent():
    uniforms = np.random.default_rng(0).random((500, 2, 8))
    uniforms[0, :, :2] = 0.0, 1 - 2.0**-53
    radius, angle = np.sqrt(-2 * np.log1p(-uniforms[:, 0])), 2 * np.pi * (uniforms[:, 1] - 0.5)
    transform_to_normal(uniforms.reshape(-1))
    np.testing.assert_allclose(uniforms, np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), atol=1e-10)
    samples = sample_standard_normal(20_001, 17, np.random.default_rng(1))
    assert stats.kstest(samples.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.corrcoef(np.hstack([samples, samples**2]).T), np.eye(34), atol=0.03)
