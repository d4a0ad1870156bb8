"""`LatentTransition` against sums over all paths, simulated sequences and published fits."""

import datetime as dt
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

import gapmix as gm
from gapmix import analysis
from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.data.adapters.factory import open_table
from gapmix.data.reason import ColumnReason
from gapmix.mixture.em.passes import TablePass
from tests.analysis.reference_models import REFERENCE, assert_same_fit, load_reference_table, parametrize_references
from tests.estimators.panel_cases import (
    LONG_SETTINGS,
    TRANSITION_CASES,
    TRANSITIONS,
    fit_case,
    get_parameter_values,
    make_markov_sequences,
    make_panel,
)

# By case name: the shape of the sequences, and a function that expresses their step numbers as other times.
TIME_ENCODINGS = {
    "months": ((3, 400), lambda table: pd.Series(np.datetime64("1990-01") + table["wave"].to_numpy(), table.index)),
    "subject offsets": ((2, 600), lambda table: table["wave"] + 0.5 * table["id"] + table.index % 7 / 50),
    "two cohorts": ((300, 5), lambda table: 2 * table["wave"] + table["id"] % 2),
    "interview dates": (
        (300, 3),
        lambda table: pd.Timestamp("1980") + pd.to_timedelta(365 * table["wave"] + table["id"] % 3, "D"),
    ),
    "durations": ((300, 12), lambda table: pd.to_timedelta(table["wave"], "W")),
}


def fit_two_classes(table, **settings):
    return gm.LatentTransition(2, covariance_type="diag", n_init=2, **LONG_SETTINGS, **settings).fit(table)


def compute_chain_parameters(model, rows):
    """Return the initial probabilities and the three transition matrices of the subject with `rows`."""
    if "x" not in rows:
        return model.weights_, np.broadcast_to(model.transitions_, (3, 2, 2))
    x = rows["x"].iloc[0]
    initial = special.softmax(get_parameter_values(model, "coefficient") @ [1, x])
    odds_ratios = np.exp(
        get_parameter_values(model, "transition_coefficient").T * (x - model.schema_["x"].coding.center)
    )
    matrices = get_parameter_values(model, "transition_at_means").reshape(2, 3, 2).swapaxes(0, 1) * odds_ratios[:, None]
    return initial, matrices / matrices.sum(axis=2, keepdims=True)


def compute_row_densities(model, row, is_wave_specific):
    """Return the density of the observed cells of `row` in each class."""
    densities = np.ones(2)
    for name, value in (("a", row.a), ("b", row.b)):
        if not np.isnan(value):
            densities *= get_parameter_values(model, "probability", column=name, level=str(int(value)))[:, 0]
    if not np.isnan(row.c):
        labels = {"wave": str(int(row.wave))} if is_wave_specific else {}
        means, sds = (get_parameter_values(model, parameter, **labels)[:, 0] for parameter in ("mean", "sd"))
        densities *= stats.norm.pdf(row.c, means, sds)
    return densities


def match_nearest_values(actual, expected):
    """Return the index of the nearest value in `actual` for each value in `expected`."""
    return np.abs(np.subtract.outer(expected, actual)).argmin(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSITION_CASES)
def test_latent_transition_matches_the_sum_over_all_paths(name):
    model, X = fit_case(name)
    X = X[X["id"] < 1040]
    paths = np.array(list(product(range(2), repeat=4)))
    posterior, labels = model.predict_proba(X), model.predict(X)
    log_likelihood = 0.0
    for _, rows in X.reset_index(drop=True).groupby("id"):
        initial, matrices = compute_chain_parameters(model, rows)
        joint = initial[paths[:, 0]] * matrices[range(3), paths[:, :-1], paths[:, 1:]].prod(axis=1)
        steps = ((rows["wave"] - 7) // 2).astype(int)
        for step, row in zip(steps, rows.itertuples(), strict=True):
            joint = joint * compute_row_densities(model, row, name == "by wave")[paths[:, step]]
        log_likelihood += np.log(joint.sum())
        np.testing.assert_allclose(posterior[rows.index, 1], joint @ paths[:, steps] / joint.sum())
        np.testing.assert_array_equal(labels[rows.index], paths[joint.argmax(), steps])
    assert model.score(X) * X["id"].nunique() == pytest.approx(log_likelihood)


@pytest.mark.slow
def test_latent_transition_selects_two_classes_and_excludes_a_constant_column():
    with pytest.warns(gm.GapmixWarning, match="constant within a subject.*'x'"):
        model = gm.LatentTransition(**LONG_SETTINGS).fit(make_panel()[["id", "wave", "a", "b", "c", "x"]])
    np.testing.assert_allclose(model.transitions_, TRANSITIONS, atol=0.05)


@pytest.mark.slow
def test_latent_transition_fits_a_million_steps_with_absent_rows():
    rng = np.random.default_rng(0)
    states = (rng.random(1_000_000) < 0.02).cumsum() % 2
    table = pl.DataFrame({"t": np.arange(len(states)), "y": rng.normal(3.0 * states)})
    table = table.filter(rng.random(len(states)) < 0.7)
    model = gm.LatentTransition(2, time="t", covariance_type="diag", random_state=0).fit(table)
    np.testing.assert_allclose(model.transitions_.diagonal(), 0.98, atol=1e-3)
    assert abs((model.predict(table) == states[table["t"]]).mean() - 0.5) > 0.48
    assert model.n_samples_ == len(table)


@pytest.mark.parametrize(
    "format_wave",
    [lambda wave: f"wave {wave}", lambda wave: dt.date(2020, wave - 6, 1), lambda wave: f"2020-0{wave - 6}-01"],
    ids=["labels", "dates", "date strings"],
)
def test_latent_transition_accepts_labels_and_dates_as_times(format_wave):
    expected, X = fit_case("stationary")
    relabeled = X.assign(wave=[format_wave(int(wave)) for wave in X["wave"]])
    model = gm.LatentTransition(**expected.get_params()).fit(relabeled)
    assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_)


def test_latent_transition_rejects_invalid_times():
    X = make_panel()[["id", "wave", "c"]]
    for table, message in (
        (pd.concat([X, X.query("id == 1005 and wave == 9")]), "Subject 1005 has the time 9 twice"),
        (X.assign(wave=X["wave"] + X["c"].fillna(0) + X.index / 1e4), "times are irregular"),
        (X.assign(wave=X["wave"].map(dict(zip([7, 9, 11, 13], "wxyz", strict=True)))), "their order is unknown"),
        (X.assign(wave=X["wave"].mask(X.index == 4)), "'wave' .* in row 4"),
    ):
        with pytest.raises(gm.InputError, match=message):
            gm.LatentTransition(2, **LONG_SETTINGS).fit(table)


@pytest.mark.parametrize("name", TIME_ENCODINGS)
def test_latent_transition_infers_steps_from_recorded_times(name):
    shape, encode_times = TIME_ENCODINGS[name]
    table = make_markov_sequences(*shape)
    table = table[(table["wave"] == 0) | (np.random.default_rng(1).random(len(table)) < 0.8)]
    expected, model = fit_two_classes(table), fit_two_classes(table.assign(wave=encode_times(table)))
    np.testing.assert_allclose(model.transitions_, expected.transitions_, atol=1e-5)
    assert model.n_samples_ == expected.n_samples_


def test_latent_transition_warns_of_uneven_waves():
    with pytest.warns(gm.GapmixWarning, match="unevenly spaced"):
        model = fit_two_classes(make_markov_sequences(200, 4).replace({"wave": {3: 9}}))
    assert "unevenly spaced" in model.notes_[0]


def test_latent_transition_treats_absent_rows_like_missing_covariates():
    table = make_markov_sequences(200, 4).assign(x=np.random.default_rng(1).normal(size=800))
    is_absent = table.index % 11 == 1
    masked = table.assign(x=table["x"].mask(is_absent), y=table["y"].mask(is_absent))
    with pytest.warns(gm.GapmixWarning, match="carried forward"):
        first, second = (fit_two_classes(X, covariates="x", prior_strength=0) for X in (table[~is_absent], masked))
    assert first.log_likelihood_ == pytest.approx(second.log_likelihood_)
    assert first.notes_ == second.notes_ != []


def test_wave_weights_correct_for_dropout_that_depends_on_a_covariate():
    rng = np.random.default_rng(0)
    x = rng.random((4000, 1)) < 0.5
    states = (rng.random((4000, 5)) < np.where(x, 0.3, 0.03)).cumsum(axis=1) > 0
    table = make_markov_sequences(4000, 5).assign(x=x.repeat(5), y=rng.normal(4.0 * states).ravel())
    is_retained = (rng.random((4000, 5)) < np.where(x, [1, *[0.6] * 4], 1)).cumprod(axis=1).ravel() > 0
    model = fit_two_classes(table[is_retained], covariates="x")
    np.testing.assert_allclose(model.wave_weights_[:, 1], states.mean(axis=0), atol=0.025)


@pytest.mark.slow
def test_latent_transition_objective_increases_under_separation_by_a_covariate():
    table = make_markov_sequences(100, 4).assign(x=np.random.default_rng(0).standard_t(3, 400))
    model = gm.LatentTransition(4, covariates="x", stationary=False, n_init=2, **LONG_SETTINGS).fit(table)
    assert np.diff(model.history_).min() > -1e-8
    assert np.abs(get_parameter_values(model, "transition_coefficient")).max() < 10


def test_latent_transition_excludes_columns_that_the_time_determines():
    table = make_markov_sequences(60, 12)
    with pytest.warns(gm.GapmixWarning, match="'is_last', 'age'"):
        model = fit_two_classes(table.assign(is_last=table["wave"] == 11, age=table["wave"] + table["id"] % 9))
    reasons = [column.reason for column in model.schema_.columns if column.name != "y"]
    assert reasons == [ColumnReason.SUBJECT, ColumnReason.TIME, *[ColumnReason.DETERMINED_BY_TIME] * 2]
    assert model.log_likelihood_ == pytest.approx(fit_two_classes(table).log_likelihood_)


@pytest.mark.parametrize(("tile_rows", "chunk_rows"), [(1, 8), (5, 24), (40, 8)])
def test_latent_transition_results_do_not_depend_on_the_chunk_size(tile_rows, chunk_rows, monkeypatch):
    model, X = fit_case("covariates")
    expected_posterior, expected_score = model.predict_proba(X), model.score(X)
    monkeypatch.setattr("gapmix.data.encoding.encoded_table._TILE_ROWS", tile_rows)
    monkeypatch.setattr(TablePass, "split_rows", lambda self: self.table.split_chunks(chunk_rows))
    np.testing.assert_allclose(model.predict_proba(X), expected_posterior, atol=1e-12)
    assert model.score(X) == pytest.approx(expected_score, rel=1e-12)


@pytest.mark.slow
@parametrize_references("latent_transitions")
def test_latent_transition_matches_mplus(section, name):
    entry = REFERENCE[section][name]
    table = load_reference_table(entry)
    settings = {"prior_strength": 0, "random_state": 0, "column_types": "categorical"}
    if name.endswith("no_transitions"):
        waves = [
            table[names].set_axis(range(10), axis=1).assign(wave=index) for index, names in enumerate(entry["waves"])
        ]
        assert_same_fit(gm.Mixture(4, groups="wave", **settings).fit(pd.concat(waves)), entry)
        return
    settings |= {"waves": entry["waves"], "invariant": entry["invariant"], "covariates": entry["covariates"]}
    model = gm.LatentTransition(4, stationary=False, **settings).fit(table)
    assert_same_fit(model, entry)
    orders = [match_nearest_values(*pair) for pair in zip(model.wave_weights_, entry["class_shares"], strict=True)]
    for step, matrix in enumerate(entry["transitions"]):
        np.testing.assert_allclose(model.transitions_[step][np.ix_(*orders[step : step + 2])], matrix, atol=3e-3)
    context = InferenceContext.from_model(model, open_table(table), None)
    assert context.scaling_correction == pytest.approx(entry["scaling_correction"], rel=0.03)


@pytest.mark.slow
@parametrize_references("hidden_markov")
def test_latent_transition_matches_depmix(section, name):
    entry = REFERENCE[section][name]
    X = load_reference_table(entry)[[entry["id"], entry["time"], *entry["categorical"], *entry["numeric"]]]
    settings = {"subject": entry["id"], "time": entry["time"], "covariance_type": "diag", "prior_strength": 0}
    model = gm.LatentTransition(entry["K"], random_state=0, **settings).fit(X)
    assert_same_fit(model, entry)
    order = match_nearest_values(model.transitions_.diagonal(), np.diagonal(entry["transitions"]))
    np.testing.assert_allclose(model.transitions_[np.ix_(order, order)], entry["transitions"], atol=2e-3)
    assert analysis.standard_errors(model, X).query("parameter == 'transition'")["std_error"].between(1e-3, 0.2).all()
