"""Partitioned tables give the same results as in-memory tables."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

import gapmix as gm
from gapmix.cli import main
from gapmix.estimators import base
from gapmix.io import directories
from gapmix.mixture.em.problem import EMProblem
from gapmix.parallel import partitions
from tests.estimator_cases import ESTIMATORS, format_estimator_id, ignore_epoch_limit
from tests.helpers import make_mixed_table

distributed = pytest.importorskip("distributed")
dd, da = pytest.importorskip("dask.dataframe"), pytest.importorskip("dask.array")


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as local_cluster:
        yield local_cluster


@pytest.fixture(scope="module")
def table():
    """A table sorted by class, with a level in only one partition, a rare class, and columns that one partition lacks."""
    frame, _, y = make_mixed_table(3000, n_numeric=3)
    frame = frame.with_columns(y=y).sort("y").drop("n0")
    return frame.with_columns(
        frame["c0"].scatter([2999], "rare"),
        frame["x1"].scatter(range(700), None),
        frame["c1"].scatter(range(700), None),
        frame["y"].scatter([5], 7),
    )


def make_dask_frame(table):
    pandas = table.to_pandas()
    return dd.from_map(
        lambda rows: pandas[rows],
        [slice(0, 0), slice(0, 700), slice(700, 700), slice(700, 2000), slice(2000, None)],
        meta=pandas[:0],
    )


def make_initialized_estimators(table):
    X = table.drop("y")
    with pytest.warns(gm.GapmixWarning, match="converged"):
        initial_model = gm.Mixture(3, covariance_type="full", n_init=1, max_iter=2, random_state=0).fit(X)
    return [
        gm.Mixture(init=initial_model, max_iter=12, tol=0),
        gm.NaiveBayes(),
        gm.MixtureClassifier(1, covariance_type="full", tol=0, max_iter=60),
        gm.KMeans(3, init=gm.KMeans(3, max_iter=1, random_state=0).fit(X), tol=0),
        gm.SoftmaxRegression(tol=1e-11),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(5))
@pytest.mark.parametrize("backend", ["cluster", "threads", "lazy"])
def test_fit_on_partitions_matches_in_memory_fit(table, index, backend, request, monkeypatch):
    model, X = make_initialized_estimators(table)[index], table.drop("y")
    expected = clone(model).fit(X, table["y"])
    monkeypatch.setattr(partitions, "_MAX_BYTES_IN_MEMORY", 50_000)
    if index != 2:  # MixtureClassifier's prior uses a robust scale, which is exact only on the full table
        monkeypatch.setattr(base, "SAMPLE_ROWS", 900)
    if backend == "cluster":
        with distributed.Client(request.getfixturevalue("cluster")):
            dask_frame = make_dask_frame(table)
            model.fit(dask_frame.drop(columns="y"), dask_frame["y"])
    else:
        model.fit(table.lazy() if backend == "lazy" else make_dask_frame(table), "y")
    method = "transform" if index == 3 else "predict_proba"
    rows = X.filter(table["y"] != 7)
    # Naive Bayes uses that scale for the rare class, so only the other classes are compared.
    actual, reference = (getattr(fitted, method)(rows)[:, :3] for fitted in (model, expected))
    np.testing.assert_allclose(*(a / a.sum(axis=1, keepdims=True) for a in (actual, reference)), atol=1e-9, rtol=0)
    assert getattr(model, "log_likelihood_", 0) == pytest.approx(getattr(expected, "log_likelihood_", 0), rel=1e-9)


@pytest.mark.slow
def test_fit_recovers_from_killed_worker(table, cluster, monkeypatch):
    X, model, run_e_step, calls = table.drop("y"), make_initialized_estimators(table)[0], EMProblem.run_e_step, []
    with distributed.Client(cluster) as client:

        def kill_worker_on_fourth_iteration(self, batch):
            calls.append(1)
            if len(calls) == 4:
                keys_by_worker = client.has_what()
                busiest = max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))
                os.kill(client.run(os.getpid)[busiest], signal.SIGKILL)
            return run_e_step(self, batch)

        monkeypatch.setattr(EMProblem, "run_e_step", kill_worker_on_fourth_iteration)
        actual = clone(model).fit(make_dask_frame(X))
    assert len(calls) == 13
    np.testing.assert_allclose(actual.predict_proba(X), model.fit(X).predict_proba(X), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=format_estimator_id)
@ignore_epoch_limit
def test_estimator_fits_and_predicts_on_lazy_input(estimator, table, monkeypatch):
    monkeypatch.setattr(base, "SAMPLE_ROWS", 900)
    model, X = clone(estimator), table.drop("y")
    if hasattr(model, "sample_size"):
        with pytest.warns(gm.GapmixWarning, match="sample of 900 of the 3,000"):
            model.set_params(sample_size=900).fit(make_dask_frame(table), "y")
    else:
        model.fit(X.lazy(), table["y"])
        assert getattr(model, "n_samples_", 3000) == 3000
    for method in (getattr(model, name) for name in ("predict", "transform", "impute") if hasattr(model, name)):
        expected = np.asarray(method(X.to_pandas())).reshape(3000, -1)
        for actual in (method(make_dask_frame(X)).compute(), method(X.lazy()).collect().to_pandas()):
            for a, b in zip(np.asarray(actual).reshape(3000, -1).T, expected.T, strict=True):
                assert a.tolist() == pytest.approx(b.tolist())


def test_mixture_accepts_dask_array_with_weights():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(1000, 3)) + 5 * (np.arange(1000) % 2)[:, None], rng.integers(3, size=1000)
    lazy, model = (
        da.from_array(X, (300, 2)),
        gm.Mixture(2, covariance_type="diag", weight_type="frequency", random_state=0),
    )
    actual = clone(model).fit(lazy, sample_weight=da.from_array(weights, 77))
    assert actual.log_likelihood_ == pytest.approx(model.fit(X, sample_weight=weights).log_likelihood_)
    assert actual.bic(lazy) == pytest.approx(model.bic(X))
    assert actual.predict_proba(lazy).shape == (1000, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "on_cluster"), [("csv", False), ("parquet", False), ("csv", True)])
def test_commands_stream_directory_input(table, suffix, on_cluster, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(directories, "_BYTES_PER_SLICE", 20_000)
    monkeypatch.setattr(directories, "_CELLS_PER_SLICE", 5000)
    Path("in").mkdir()
    for index, rows in enumerate([slice(0, 700), slice(0, 0), slice(700, None)]):
        gm.write_table(table[rows], f"in/{index}.{suffix}")
    scheduler_options = ["--scheduler", request.getfixturevalue("cluster").scheduler_address] if on_cluster else []
    fit_command = "fit in -k 3 --covariance tied --ignore y -o m.gapmix --assign classes --json"
    assert main([*fit_command.split(), *scheduler_options]) == 0
    model, X = gm.load("m.gapmix"), table.drop("y")
    assert json.loads(capsys.readouterr().out)["log_likelihood"] == pytest.approx(model.score_samples(X).sum())
    assert (
        main(["impute", f"in/*.{suffix}", "--model", "m.gapmix", "--fill", "x1", "-o", "filled", *scheduler_options])
        == 0
    )
    classes, imputed = (
        pl.concat(map(gm.read_table, sorted(Path(name).iterdir())), how="vertical_relaxed")
        for name in ("classes", "filled")
    )
    assert classes["class"].to_list() == model.predict(X).tolist()
    assert imputed["x1"].to_list() == pytest.approx(model.impute(X)["x1"].to_list())
    assert main(["impute", "in", "-o", "filled"]) == 2
    assert (
        main(
            ["classify", "in", "--target", "c1", "--method", "naive-bayes", "-o", "labels.parquet", *scheduler_options]
        )
        == 0
    )
    assert not pl.read_parquet("labels.parquet/*")["c1"].has_nulls()
