"""Timed cases for latent class models and Gaussian mixtures.

Every library runs 30 EM iterations from the same kind of initialization, and its entire `fit` is timed. If the peer
accepts initial parameters, both libraries get the same ones, and gapmix runs without acceleration as the peer does.
"""

import numpy as np
from sklearn.mixture import GaussianMixture

import gapmix as gm
from benchmarks.harness import Comparison, TimedCall, build_installed_peers, get_data_path, register_case
from benchmarks.synthetic import generate_blobs, generate_latent_classes, mask_values

N_ITER = 30


def make_gapmix_call(X, n_components, **params):
    model = gm.Mixture(n_components, prior_strength=0, n_init=1, max_iter=N_ITER, tol=0, random_state=0)
    model.set_params(**params)
    return TimedCall("gapmix", lambda: model.fit(X), lambda fitted: fitted.score(X))


def make_stepmix_call(X, n_components, measurement, target_speedup, initial_model=None, **params):
    from stepmix import StepMix

    model = StepMix(n_components, measurement=measurement, max_iter=N_ITER, abs_tol=0, random_state=0, progress_bar=0)
    model.set_params(**params)
    if initial_model is not None:  # StepMix has no parameter for initial values
        initial_parameters = {
            "weights": initial_model.weights_,
            "measurement": {"means": initial_model.means_, "covariances": initial_model.covariances_},
            "measurement_in": X.shape[1],
        }
        model._initialize_parameters = lambda *_: model.set_parameters(initial_parameters)
    return TimedCall("StepMix", lambda: model.fit(X), lambda fitted: fitted.score(X), target_speedup)


def make_pomegranate_call(X, make_components, target_speedup):
    """Return a timed fit. `make_components` maps the module `pomegranate.distributions` to the initial components."""
    from pomegranate import distributions
    from pomegranate.gmm import GeneralMixtureModel

    def fit_model():
        return GeneralMixtureModel(make_components(distributions), max_iter=N_ITER, tol=-np.inf).fit(X)

    return TimedCall("pomegranate", fit_model, lambda fitted: float(fitted.log_probability(X).mean()), target_speedup)


def fit_initial_model(X, covariance_type):
    """Return a 10-component model after one iteration on 1,000 rows, as the initialization for all libraries."""
    return gm.Mixture(10, covariance_type=covariance_type, n_init=1, max_iter=1, tol=0, random_state=0).fit(X[:1000])


def make_sklearn_call(X, initial_model, target_speedup):
    covariance_type, covariances = initial_model.covariance_type, initial_model.covariances_
    model = GaussianMixture(
        10,
        covariance_type=covariance_type,
        max_iter=N_ITER,
        tol=0,
        reg_covar=0,
        init_params="random_from_data",
        weights_init=initial_model.weights_,
        means_init=initial_model.means_,
        precisions_init=np.linalg.inv(covariances) if covariance_type == "full" else 1 / covariances,
    )
    return TimedCall("scikit-learn", lambda: model.fit(X), lambda fitted: fitted.score(X), target_speedup)


@register_case("latent_class")
def compare_latent_classes():
    X, _ = generate_latent_classes(100_000, 30, 4, 8)
    initial_probabilities = np.random.default_rng(0).dirichlet(np.full(4, 5.0), (8, 30)).astype(np.float32)

    def make_components(distributions):
        return [distributions.Categorical(probabilities.copy()) for probabilities in initial_probabilities]

    peers = build_installed_peers(
        lambda: make_stepmix_call(X, 8, "categorical", target_speedup=100),
        lambda: make_pomegranate_call(X, make_components, target_speedup=50),
    )
    return Comparison(make_gapmix_call(X, 8, column_types="categorical"), peers, tolerance=1e-4)


@register_case("latent_class_holes")
def compare_latent_classes_with_missing_values():
    X = mask_values(generate_latent_classes(100_000, 30, 4, 8)[0], 0.1)
    peer = make_stepmix_call(X, 8, "categorical_nan", target_speedup=350)
    return Comparison(make_gapmix_call(X, 8, column_types="categorical"), [peer], tolerance=1e-4)


@register_case("latent_class_election")
def compare_latent_classes_on_election():
    table = gm.read_table(get_data_path("election.csv"))[:, :12]
    codes = np.column_stack([column.rank("dense").cast(float).to_numpy() - 1 for column in table])
    model = gm.Mixture(3, prior_strength=0, n_init=20, random_state=0)
    peer = make_stepmix_call(codes, 3, "categorical_nan", target_speedup=100, n_init=20, max_iter=1000, abs_tol=1e-10)
    peer.score = lambda fitted: fitted.score(codes) * len(codes)
    candidate = TimedCall("gapmix", lambda: model.fit(table), lambda fitted: fitted.log_likelihood_)
    return Comparison(candidate, [peer], tolerance=0.002)


@register_case("gaussian_full")
def compare_full_gaussians():
    X, _ = generate_blobs(200_000, 16, 10)
    initial_model = fit_initial_model(X, "full")
    means, covariances = initial_model.means_.astype(np.float32), initial_model.covariances_.astype(np.float32)

    def make_components(distributions):
        return [distributions.Normal(mean.copy(), cov.copy()) for mean, cov in zip(means, covariances, strict=True)]

    peers = [make_sklearn_call(X, initial_model, target_speedup=28)]
    peers += build_installed_peers(lambda: make_pomegranate_call(X.astype(np.float32), make_components, 6))
    return Comparison(make_gapmix_call(X, 10, init=initial_model, accelerate=False), peers, tolerance=1e-3)


@register_case("gaussian_diagonal")
def compare_diagonal_gaussians():
    X, _ = generate_blobs(200_000, 16, 10)
    initial_model = fit_initial_model(X, "diag")
    peer = make_sklearn_call(X, initial_model, target_speedup=14)
    return Comparison(make_gapmix_call(X, 10, init=initial_model, accelerate=False), [peer], tolerance=1e-6)


@register_case("gaussian_diagonal_holes")
def compare_diagonal_gaussians_with_missing_values():
    X = mask_values(generate_blobs(200_000, 16, 10)[0], 0.2)
    initial_model = fit_initial_model(X, "diag")
    peer = make_stepmix_call(X, 10, "gaussian_diag_nan", target_speedup=100, initial_model=initial_model)
    return Comparison(make_gapmix_call(X, 10, init=initial_model, accelerate=False), [peer], tolerance=1e-4)


@register_case("gaussian_full_holes")
def compare_full_gaussians_with_missing_values():
    """No peer supports missing values here, so scikit-learn fits the complete table, on which both are scored."""
    complete, _ = generate_blobs(200_000, 16, 10)
    initial_model = fit_initial_model(complete, "full")
    candidate = make_gapmix_call(mask_values(complete, 0.2), 10, init=initial_model, accelerate=False)
    candidate.score = lambda fitted: fitted.score(complete)
    return Comparison(candidate, [make_sklearn_call(complete, initial_model, target_speedup=6)], tolerance=0.02)
