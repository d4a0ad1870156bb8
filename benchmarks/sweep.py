"""Time the estimators' methods against the fastest peer, on many shapes. Usage: python -m benchmarks.sweep [WORD ...].

Only the cases whose labels contain every WORD are run. A peer's time includes the preprocessing that it needs for text
and missing values. Iterative fits run the same number of iterations in all libraries.
"""

import sys
import warnings
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn import cluster, ensemble, impute, linear_model, mixture, naive_bayes, neural_network, preprocessing, tree
from sklearn.pipeline import make_pipeline

import gapmix as gm
from benchmarks.harness import TimedCall, time_call
from benchmarks.synthetic import generate_latent_classes, mask_values

N_ITER = 10


class TableSpec(NamedTuple):
    """A synthetic table. `content` is "numbers" or "missing" for NumPy arrays, or "pandas" or "Polars" for text."""

    n_rows: int
    n_columns: int
    n_classes: int
    content: str

    def __str__(self):
        return f"{self.n_rows}x{self.n_columns} K={self.n_classes} {self.content}"

    @property
    def is_text(self):
        return self.content in ("pandas", "Polars")

    @property
    def is_large(self):
        return self.n_rows * self.n_columns > 5e6


class ModelSet(NamedTuple):
    """A gapmix estimator, its peers by name, and the methods to time in addition to `fit`."""

    model: object
    peers: dict
    methods: list[str]


TABLE_SPECS = [
    *(
        TableSpec(*dimensions, content)
        for dimensions in ((200, 7, 2), (20_000, 13, 2), (20_000, 13, 100), (2_000_000, 5, 2))
        for content in ("numbers", "missing", "pandas", "Polars")
    ),
    *(TableSpec(200, 1000, 2, content) for content in ("numbers", "missing", "pandas")),
    TableSpec(20_000, 1000, 2, "numbers"),
]


@lru_cache(maxsize=1)
def generate_data(spec):
    if spec.is_text:
        codes, y = generate_latent_classes(spec.n_rows, spec.n_columns, 5, spec.n_classes)
        levels = pl.Series(["never", "rarely", "sometimes", "often", "always"])
        frame = pl.DataFrame({f"q{index}": levels.gather(column) for index, column in enumerate(codes.T)})
        return frame.to_pandas() if spec.content == "pandas" else frame, y
    rng = np.random.default_rng(0)
    y = rng.integers(spec.n_classes, size=spec.n_rows)
    X = rng.normal(0, 2 / spec.n_columns**0.5, (spec.n_classes, spec.n_columns))[y]
    X += rng.standard_normal(X.shape)
    return mask_values(X, 0.1) if spec.content == "missing" else X, y


def add_preprocessing(spec, model, encoder=preprocessing.OneHotEncoder, supports_missing=False):
    if spec.is_text:
        return make_pipeline(encoder(), model)
    if spec.content == "missing" and not supports_missing:
        return make_pipeline(impute.SimpleImputer(), model)
    return model


def build_intelex_peer(spec, module, class_name, **params):
    """Return {"intelex": estimator}, or {} if scikit-learn-intelex is not installed or does not apply."""
    if spec.content != "numbers" or not find_spec("sklearnex"):
        return {}
    return {"intelex": getattr(import_module(f"sklearnex.{module}"), class_name)(**params)}


def build_mixtures(spec, covariance_type="diag"):
    from stepmix import StepMix

    if covariance_type == "full" and (spec.content != "numbers" or spec.n_columns > 100):
        return None
    n_iter = 3 if spec.is_large else N_ITER
    params = {"covariance_type": covariance_type, "max_iter": n_iter, "tol": 0}
    model = gm.Mixture(spec.n_classes, n_init=1, **params)
    methods = ["predict", "predict_proba", "score"]
    if spec.content == "numbers":
        peer = mixture.GaussianMixture(spec.n_classes, init_params="k-means++", **params)
        return ModelSet(model, {"scikit-learn": peer}, [*methods, "sample"])
    measurement = "categorical" if spec.is_text else "gaussian_diag_nan"
    peer = StepMix(spec.n_classes, measurement=measurement, max_iter=n_iter, abs_tol=0, progress_bar=0)
    peer = add_preprocessing(spec, peer, preprocessing.OrdinalEncoder, supports_missing=True)
    return ModelSet(model, {"StepMix": peer}, methods)


def build_kmeans(spec):
    params = {"n_clusters": spec.n_classes, "max_iter": N_ITER, "tol": 0, "random_state": 0}
    peers = {"scikit-learn": add_preprocessing(spec, cluster.KMeans(**params))}
    peers |= build_intelex_peer(spec, "cluster", "KMeans", **params)
    return ModelSet(gm.KMeans(**params), peers, ["predict", "transform"])


def build_naive_bayes(spec):
    peer = naive_bayes.CategoricalNB() if spec.is_text else naive_bayes.GaussianNB()
    peers = {"scikit-learn": add_preprocessing(spec, peer, preprocessing.OrdinalEncoder)}
    return ModelSet(gm.NaiveBayes(), peers, ["predict", "predict_proba"])


def build_softmax(spec):
    peers = {"scikit-learn": add_preprocessing(spec, linear_model.LogisticRegression(max_iter=1000, tol=1e-5))}
    return ModelSet(gm.SoftmaxRegression(), peers, ["predict", "predict_proba"])


def build_networks(spec):
    params = {"max_iter": 1 if spec.is_large else 3, "batch_size": 200, "early_stopping": False}
    peers = {"scikit-learn": add_preprocessing(spec, neural_network.MLPClassifier(**params))}
    return ModelSet(gm.NeuralNetClassifier(**params), peers, ["predict_proba"])


def build_trees(spec, class_name):
    params = {"random_state": 0, "max_depth": 8 if spec.is_large else None}
    if class_name.endswith("Classifier"):
        params["criterion"] = "gini"
    peers, module = {}, tree
    if class_name.startswith("Random"):
        params |= {"n_estimators": 2 if spec.is_large else 20, "n_jobs": -1}
        peers, module = build_intelex_peer(spec, "ensemble", class_name, **params), ensemble
    peer = getattr(module, class_name)(**params)
    peers["scikit-learn"] = add_preprocessing(spec, peer, preprocessing.OrdinalEncoder, supports_missing=True)
    return ModelSet(getattr(gm, class_name)(**params), peers, ["predict"])


def build_simple_imputers(spec):
    if spec.content != "missing":
        return None
    return ModelSet(gm.Imputer("simple"), {"scikit-learn": impute.SimpleImputer()}, ["transform"])


# Each builder returns a ModelSet, or None if the estimator does not apply to the table.
BUILDERS = {
    "Mixture": build_mixtures,
    "Mixture(full)": partial(build_mixtures, covariance_type="full"),
    "KMeans": build_kmeans,
    "NaiveBayes": build_naive_bayes,
    "SoftmaxRegression": build_softmax,
    "NeuralNetClassifier": build_networks,
    "Imputer(simple)": build_simple_imputers,
} | {
    name: partial(build_trees, class_name=name)
    for name in ("DecisionTreeClassifier", "RandomForestClassifier", "RandomForestRegressor")
}


def make_method_call(model, method, X, y):
    arguments = {"fit": (X, y), "sample": (len(y),)}.get(method, (X,))
    return TimedCall(method, lambda: getattr(model, method)(*arguments))


def compare_methods(name, spec):
    """Yield (speedup over the fastest peer, line to print) for each method of the estimator `name`."""
    models = BUILDERS[name](spec)
    if models is None:
        return
    X, y = generate_data(spec)
    if name.endswith("Regressor"):
        y = y + np.random.default_rng(1).normal(0, 0.5, len(y))
    for method in ["fit", *models.methods]:
        libraries = {"gapmix": models.model} | models.peers
        calls = {library: make_method_call(model, method, X, y) for library, model in libraries.items()}
        best_seconds = {library: time_call(call)[0] for library, call in calls.items()}
        for library, call in calls.items():
            if best_seconds[library] < 0.5 or library == "gapmix":  # gapmix's first call may include compilation
                best_seconds[library] = min(best_seconds[library], time_call(call)[0])
        seconds = best_seconds.pop("gapmix")
        peer = min(best_seconds, key=best_seconds.get)
        speedup = best_seconds[peer] / seconds
        label = f"{name}.{method} {spec}"
        yield speedup, f"{speedup:6.2f}x  {label:<62} {1e3 * seconds:9.2f} ms  {peer} {1e3 * best_seconds[peer]:.2f} ms"


def main(words):
    results = []
    for spec in TABLE_SPECS:
        for name in BUILDERS:
            if not all(word in f"{name}. {spec}" for word in words):
                continue
            for speedup, line in compare_methods(name, spec):
                print(line, flush=True)
                results.append((speedup, line))
    print(f"\n{sum(speedup >= 2 for speedup, _ in results)} of {len(results)} are at least 2x. The worst:")
    print(*(line for _, line in sorted(results)[:20]), sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
