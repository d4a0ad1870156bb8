import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import gapmix as gm
from gapmix.parallel.threads import limit_threads, map_in_threads
from gapmix.utils.errors import suppress_warnings, warn_user


def test_suppress_warnings_does_not_affect_other_threads():
    with pytest.warns(gm.GapmixWarning) as recorded, suppress_warnings(), ThreadPoolExecutor(1) as executor:  # noqa: PT031
        warn_user("suppressed")
        executor.submit(warn_user, "from another thread").result()
    assert [str(warning.message) for warning in recorded] == ["from another thread"]


def test_suppress_warnings_applies_to_worker_threads():
    barrier = threading.Barrier(2, timeout=60)

    def warn_in_task(_):
        barrier.wait()
        warn_user("suppressed")

    with warnings.catch_warnings(record=True, action="always") as recorded, limit_threads(2), suppress_warnings():
        map_in_threads(warn_in_task, range(2))
    assert recorded == []


def test_concurrent_predictions_leave_warning_filters_unchanged():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = gm.AutoClassifier(["softmax", "naive-bayes"]).fit(X, X[:, 0] > 0)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(model.predict_proba, [X] * 50))
    assert warnings.filters == filters


@pytest.mark.parametrize(
    "call",
    [
        lambda X: gm.KMeans(2, random_state=0).fit(X),
        lambda X: gm.Imputer("simple").fit_transform(X),
        lambda X: make_pipeline(gm.Imputer("simple"), "passthrough").fit(X),
        lambda X: gm.NaiveBayes().fit(X[["x", "color"]], X["x"] > 0).predict(X.assign(color="unknown")),
    ],
    ids=["fit", "fit_transform", "pipeline", "predict"],
)
def test_warn_user_points_at_calling_line(call):
    X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=40), "color": ["red", "blue"] * 20, "empty": np.nan})
    with pytest.warns(gm.GapmixWarning) as recorded:
        call(X)
    assert {(warning.filename, warning.lineno) for warning in recorded} == {(__file__, call.__code__.co_firstlineno)}


def test_warn_user_in_worker_thread_points_at_calling_file():
    with pytest.warns(gm.GapmixWarning) as recorded, limit_threads(4):
        map_in_threads(warn_user, ["from a task"] * 2000)
    assert {warning.filename for warning in recorded} == {__file__}
