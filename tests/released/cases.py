"""Fitted estimators that cover every column type, container and option that is stored in a model file.

Usage: python -m tests.released.cases DIRECTORY, once, on the commit that releases a file format.
"""

import gzip
import json
import sys
import warnings
from functools import cache
from pathlib import Path

import pandas as pd
import polars as pl
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor

import gapmix as gm

DIRECTORY = Path(__file__).parent
COLUMN_TYPES = {"visits": "count", "red": "multinomial", "green": "multinomial", "blue": "multinomial"}
COMMON_PARAMS = {"column_types": COLUMN_TYPES, "random_state": 0}
COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
NON_FEATURE_COLUMNS = ["group", "few_labels", "outcome", "weight"]
SIZE_LEVELS = ["small", "medium", "large"]
RECORDED_ROW_COUNT = 24
QUERIES = [
    ("probability", "colour = 'b'", None),
    ("probability", "x > 0.5 and rating >= 3", "colour != 'a'"),
    ("probability", "x > 0 and y < 1", "income > 20"),
    ("probability", "visits > 2 or flag", "x = 0.37"),
    ("probability", "gain > 0", "visits = 1 and red > 1"),
    ("probability", "size >= 'medium'", "gain = 3.5"),
    ("probability", "group = 'one'", "x > 1"),
    ("expectation", "income", "rating = 2"),
    ("expectation", "2 * x + visits", "colour = 'a'"),
    ("expectation", "gain", "y between -1 and 1"),
    ("expectation", "age", "age > 40 and flag"),
    ("expectation", "y", "x = 0.2 and age = 41 and income = 25.5"),
    ("distribution", "colour", "x < 0"),
    ("distribution", "gain", None),
    ("distribution", "visits", "flag"),
    ("distribution", "income", "colour = 'c'"),
]


@cache
def load_table():
    """Return the main synthetic table, including its target and weight columns."""
    frame = pl.read_csv(DIRECTORY / "table.csv", try_parse_dates=True)
    return frame.with_columns(pl.col("size").cast(pl.Enum(SIZE_LEVELS)))


def load_features(input_name):
    """Return the feature table named `input_name`: a container type, a subset of columns, or another CSV file."""
    X = load_table().drop(NON_FEATURE_COLUMNS)
    match input_name:
        case "polars":
            return X
        case "arrow":
            return X.to_arrow()
        case "pandas":
            return X.to_pandas().astype({"size": pd.CategoricalDtype(SIZE_LEVELS, ordered=True)})
        case "numpy":
            return X.select("x", "y", "age", "income", "gain", "rating", "visits").to_numpy()
        case "sparse":
            return sparse.csr_array(X.select("red", "green", "blue", "visits").fill_null(0).to_numpy())
        case "levels":
            return X.select("colour", "flag", "size", "rating")
        case "numbers":
            return X.select("x", "y", "income")
        case "narrow":
            return X.select("x", "colour", "income")
        case "families":
            return X.select("x", "colour", "age", "gain", "rating", "flag", "size", "visits")
        case "roles":
            return pl.read_csv(DIRECTORY / "roles.csv").drop("group", "measurement")
        case "outliers":
            frame = pl.read_csv(DIRECTORY / "roles.csv").select("x", "measurement", "score")
            return frame.with_columns(frame["x"].scatter(9, 19.0))
        case "unsupported_dtypes":
            return X.select("x", "y", binary=pl.col("code").cast(pl.Binary), nested=pl.concat_list("red", "blue"))
        case "objects":
            return X.select("x", "y", objects=pl.Series(["text"] * len(X), dtype=pl.Object))
        case "constraints":
            return pl.read_csv(DIRECTORY / "constraints.csv")
    return load_panel(input_name)


def load_panel(input_name):
    """Return the columns of the longitudinal table that `input_name` selects."""
    panel = pl.read_csv(DIRECTORY / "panel.csv")
    if input_name == "panel_wide":
        return panel.with_columns(wave=pl.format("height_{}", "wave")).pivot("wave", index="person", values="height")
    columns = {
        "panel_items": ["age", "elapsed", "mood", "sleep", "stress"],
        "panel_levels": ["age", "mood", "sleep"],
        "panel_height": ["age", "height"],
        "panel_counts": ["events", "mood"],
    }[input_name]
    return panel.select("person", "wave", *columns)


def fit_model(model, input_name, target="group", weighted=False):
    """Fit `model` to the features named `input_name`, with the target that its estimator type requires."""
    table = load_table()
    y = None
    if is_regressor(model):
        y = table["outcome"]
    elif is_classifier(model):
        y = table[target]
    sample_weight = table["weight"].to_numpy() if weighted else None
    return model.fit(load_features(input_name), y, sample_weight=sample_weight)


def fit_batch(model, input_name, rows=slice(90, None)):
    return model.partial_fit(load_features(input_name)[rows], load_table()["group"][rows])


def make_base_estimators():
    """Return unfitted estimators for the main table, by case name."""
    params = COMMON_PARAMS
    return {
        **{f"Mixture-{name}": gm.Mixture(2, covariance_type=name, n_init=3, **params) for name in COVARIANCE_TYPES},
        "Mixture-auto": gm.Mixture(range(1, 4), **params),
        "Mixture-informative": gm.Mixture(2, missing="informative", n_init=3, **params),
        "Mixture-covariates": gm.Mixture(2, covariates=["size", "age"], n_init=3, **params),
        "Mixture-sampling": gm.Mixture(2, weight_type="sampling", prior_strength=0, n_init=3, **params),
        "Mixture-hard": gm.Mixture(2, hard=True, n_init=3, **params),
        "JointModel": gm.JointModel(2, n_components=[1, 3], **params),
        "NaiveBayes": gm.NaiveBayes(**params),
        "NaiveBayes-smoothed": gm.NaiveBayes(var_smoothing=1e-6, fit_prior=False, **params),
        **{
            f"MixtureClassifier-{name}": gm.MixtureClassifier(2, covariance_type=name, n_init=1, **params)
            for name in COVARIANCE_TYPES
        },
        **{f"Imputer-{method}": gm.Imputer(method, **params) for method in ("mixture", "hard", "simple")},
        "Imputer-options": gm.Imputer(
            "mixture", missing="informative", bounds={"x": (-1, None)}, delta={"y": 1, "rating": {2: 0.5}}, **params
        ),
        "KMeans": gm.KMeans(3, **params),
        "TabularClassifier": gm.TabularClassifier(column_types=COLUMN_TYPES),
        "SoftmaxRegression": gm.SoftmaxRegression(**params),
        "NeuralNetClassifier": gm.NeuralNetClassifier(4, max_iter=5, **params),
        "DecisionTreeClassifier": gm.DecisionTreeClassifier(prune=True, **params),
        "DecisionTreeRegressor": gm.DecisionTreeRegressor(max_depth=4, **params),
        "RandomForestClassifier": gm.RandomForestClassifier(5, oob_score=True, oob_importance=True, **params),
        "RandomForestRegressor": gm.RandomForestRegressor(5, oob_score=True, max_depth=4, **params),
        "GradientBoostingClassifier": gm.GradientBoostingClassifier(5, **params),
        "GradientBoostingRegressor": gm.GradientBoostingRegressor(5, **params),
    }


def generate_container_cases():
    """Yield the base estimators, fitted to each container type, with and without weights."""
    estimators = make_base_estimators()
    for index, (name, model) in enumerate(estimators.items()):
        container = ("polars", "pandas", "arrow")[index % 3]
        yield name, container, fit_model(clone(model), container, weighted=index % 2 == 1)
    for name in ("Mixture-full", "JointModel", "NaiveBayes", "Imputer-mixture", "KMeans", "SoftmaxRegression"):
        yield f"{name}-numpy", "numpy", fit_model(clone(estimators[name]).set_params(column_types=None), "numpy")
    for model in (gm.NaiveBayes(), gm.SoftmaxRegression(), gm.Mixture(2, column_types="multinomial", random_state=0)):
        yield f"{type(model).__name__}-sparse", "sparse", fit_model(model, "sparse")
    for name in ("Mixture-full", "KMeans"):
        model = clone(estimators[name]).set_params(init=fit_model(clone(estimators[name]), "pandas"))
        yield f"{name}-init", "polars", fit_model(model, "polars")
    lazy_features = load_features("polars").lazy()
    yield "NaiveBayes-lazy", "polars", gm.NaiveBayes(**COMMON_PARAMS).fit(lazy_features, load_table()[["group"]])


def generate_supervised_cases():
    """Yield semi-supervised, incremental, multi-label and stacked models."""
    params = COMMON_PARAMS
    for input_name in ("levels", "numbers"):
        model = gm.NaiveBayes(missing="informative")
        yield f"NaiveBayes-{input_name}", input_name, fit_model(model, input_name, "few_labels")
    for model in (gm.NaiveBayes(**params), gm.MixtureClassifier(1, unlabeled_weight=0.5, **params)):
        yield f"{type(model).__name__}-few-labels", "pandas", fit_model(model, "pandas", "few_labels")
    for model in (gm.NaiveBayes(**params), gm.SoftmaxRegression(**params)):
        yield f"{type(model).__name__}-partial", "polars", fit_batch(model, "polars", slice(90))
    yield "SoftmaxRegression-errors", "levels", fit_model(gm.SoftmaxRegression(alpha=0), "levels")
    yield "SoftmaxRegression-labels", "numbers", fit_model(gm.SoftmaxRegression(), "numbers", ["group", "flag"])
    stacked_models = {
        "AutoClassifier": gm.AutoClassifier(["softmax", "naive-bayes"], costs={"one": 2}, random_state=0),
        "AutoClassifier-boosting": gm.AutoClassifier(["shallow-boosting"], random_state=0),
        "AutoRegressor-forest": gm.AutoRegressor(["forest"], random_state=0),
        "AutoRegressor-linear": gm.AutoRegressor(["linear"], random_state=0),
    }
    for name, model in stacked_models.items():
        yield name, "narrow", fit_model(model, "narrow")


def generate_mixture_cases():
    """Yield mixtures with the remaining families and column dependencies."""
    params = {"n_init": 3, "random_state": 0}
    for input_name in ("levels", "numbers"):
        model = gm.Mixture(2, missing="informative", **params)
        yield f"Mixture-informative-{input_name}", input_name, fit_model(model, input_name)
    labels = load_table()["group"].to_numpy()
    yield "Mixture-labels", "polars", fit_model(gm.Mixture(init=labels, **COMMON_PARAMS), "polars")
    yield "Mixture-selected", "numbers", fit_model(gm.Mixture(random_state=0), "numbers")
    yield "Mixture-tied_diag", "numbers", fit_model(gm.Mixture(2, covariance_type="tied_diag", **params), "numbers")
    column_types = {"gain": "censored", "rating": "ordinal", "size": "ordinal", "visits": "negative_binomial"}
    model = gm.Mixture(2, covariance_type="diag", column_types=column_types, **params)
    yield "Mixture-families", "families", fit_model(model, "families")
    dependencies = {
        "associations": {"associations": [("colour", "flag")]},
        "common-associations": {"associations": [("colour", "flag")], "association_type": "common"},
        "direct-effects": {"covariates": ["size"], "direct_effects": {"flag": ["size"]}},
        "groups": {"groups": "size", "invariant": ["colour", "rating"]},
    }
    for name, dependency_params in dependencies.items():
        yield f"Mixture-{name}", "levels", fit_model(gm.Mixture(2, **dependency_params, **params), "levels")
    column_types = {"visits": "negative_binomial"}
    yield "NaiveBayes-families", "families", fit_batch(gm.NaiveBayes(column_types=column_types), "families", slice(90))


def generate_longitudinal_cases():
    """Yield latent transition and growth models, in long and wide format."""
    params = {"subject": "person", "time": "wave", "n_init": 3, "random_state": 0}
    models = {
        "LatentTransition": ("panel_items", gm.LatentTransition(2, **params)),
        "LatentTransition-selected": ("panel_levels", gm.LatentTransition(**params)),
        "LatentTransition-by-wave": ("panel_levels", gm.LatentTransition(2, stationary=False, **params)),
        "LatentTransition-covariates": ("panel_levels", gm.LatentTransition(2, covariates=["age"], **params)),
        "GrowthMixture": ("panel_height", gm.GrowthMixture(2, covariates=["age"], random="intercept", **params)),
        "GrowthMixture-counts": ("panel_counts", gm.GrowthMixture(2, column_types={"events": "count"}, **params)),
        "GrowthMixture-wide": ("panel_wide", gm.GrowthMixture(2, subject="person", n_init=3, random_state=0)),
    }
    for name, (input_name, model) in models.items():
        yield name, input_name, fit_model(model, input_name)


def generate_role_cases():
    """Yield models of tables that contain every column role, value parser and constraint."""
    params = {"column_types": {"unused": "ignore"}, "random_state": 0}
    models = {
        "Mixture-roles": ("roles", gm.Mixture(2, covariance_type="diag", n_init=3, **params)),
        "Mixture-outliers": ("outliers", gm.Mixture(2, random_state=0)),
        "JointModel-roles": ("roles", gm.JointModel(1, **params)),
        "Imputer-roles": ("roles", gm.Imputer("simple", **params)),
        "Mixture-unsupported-dtypes": ("unsupported_dtypes", gm.Mixture(1, random_state=0)),
        "Mixture-objects": ("objects", gm.Mixture(1, random_state=0)),
        "JointModel-constraints": ("constraints", gm.JointModel(1, random_state=0)),
        "Imputer-constraints": ("constraints", gm.Imputer("simple", random_state=0)),
        "Imputer-auto": ("numbers", gm.Imputer("auto", random_state=0)),
        "Imputer-forest": ("narrow", gm.Imputer("forest", random_state=0)),
    }
    for name, (input_name, model) in models.items():
        yield name, input_name, fit_model(model, input_name)


def generate_cases():
    """Yield (case name, input name, fitted model) for every case."""
    yield from generate_container_cases()
    yield from generate_supervised_cases()
    yield from generate_mixture_cases()
    yield from generate_longitudinal_cases()
    yield from generate_role_cases()


def to_json_value(value):
    """Convert a result to lists, dicts and scalars. Missing values become None."""
    if hasattr(value, "to_pandas"):
        value = value.to_pandas()
    if isinstance(value, pd.DataFrame):
        return {str(name): to_json_value(column.astype(object).tolist()) for name, column in value.items()}
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if hasattr(value, "toarray"):
        value = value.toarray()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    if hasattr(value, "schema_"):
        return type(value).__name__
    if pd.isna(value):
        return None
    return value if isinstance(value, str | int | float) else str(value)


def run_exact_queries(model):
    """Return the result of each query in `QUERIES` that `model` can evaluate in closed form."""
    results = {}
    for method, expression, given in QUERIES:
        if getattr(model, "covariates", None):
            given = " and ".join(filter(None, [given, "size = 'large' and age = 41"]))
        try:
            if method == "distribution":
                result = model.distribution(expression, given)
            else:
                estimate = getattr(model, method)(expression, given, method="exact")
                result = [estimate.value, estimate.support]
        except gm.InputError:  # the model lacks a column, or the query has no closed form
            continue
        results[f"{method}({expression} | {given})"] = result
    return results


def collect_results(model, input_name):
    """Return the parameters and fitted attributes of `model`, and its outputs for the first rows of `input_name`."""
    X = load_features(input_name)[:RECORDED_ROW_COUNT]
    attributes = [name for name in dir(model) if name.endswith("_") and name[0] != "_" and hasattr(model, name)]
    results = {name: getattr(model, name) for name in attributes if name not in ("schema_", "estimators_")}
    if "input_coef_" in results:  # version 1 called this attribute `coef_`
        results["coef_"] = results["input_coef_"]
    results |= {"settings": model.get_params(deep=False), "types": model.schema_.types}
    for method in (
        "predict",
        "predict_proba",
        "predict_interval",
        "score_samples",
        "transform",
        "impute",
        "uncertainty",
    ):
        if hasattr(model, method):
            results[method] = getattr(model, method)(X)
    for method in ("parameter_table", "coefficient_table", "rules"):
        if hasattr(model, method):
            results[method] = getattr(model, method)()
    if isinstance(model, gm.NaiveBayes):
        results["contributions"] = model.contributions(X[3:4])
    if hasattr(model, "probability"):
        results |= run_exact_queries(model)
    if hasattr(model, "partial_fit") and input_name == "polars":
        results["resumed"] = fit_batch(model, input_name).predict_proba(X)
    return to_json_value(results)


@cache
def read_recorded_results(directory):
    return json.loads(gzip.decompress((directory / "answers.json.gz").read_bytes()))


def record_cases(directory):
    """Save every case as a model file in the new `directory`, along with the results of all cases."""
    directory.mkdir(parents=True)
    recorded = {}
    for name, input_name, model in generate_cases():
        gm.save(model, directory / f"{name}.gapmix")
        recorded[name] = {"container": input_name, "answers": collect_results(model, input_name)}
    (directory / "answers.json.gz").write_bytes(gzip.compress(json.dumps(recorded).encode(), mtime=0))


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    record_cases(Path(sys.argv[1]))
