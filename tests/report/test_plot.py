"""Tests of `gapmix.plot`."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import gapmix as gm
from gapmix import plot


def render_plot(function, *arguments):
    """Call a plot function on new axes, check that it returns them, and lay the figure out."""
    ax = Figure().subplots()
    assert function(*arguments, ax=ax) is ax
    ax.figure.draw_without_rendering()
    return ax


@pytest.fixture(scope="module")
def X(penguins):
    return penguins.drop("species", "year")


@pytest.fixture(scope="module")
def mixture(X):
    with pytest.warns(gm.GapmixWarning, match="best BIC"):
        return gm.Mixture(range(1, 7), covariance_type="tied", n_init=3, random_state=0).fit(X)


@pytest.fixture(scope="module")
def decision_tree(X, penguins):
    return gm.DecisionTreeClassifier(max_depth=2).fit(X, penguins["species"])


def test_profiles_are_centered_on_overall_mean(X):
    mixture = gm.Mixture(3, covariance_type="tied", n_init=3, random_state=0).fit(X)
    lines = render_plot(plot.profiles, mixture).lines[: mixture.n_components_]
    assert mixture.weights_ @ [line.get_xdata() for line in lines] == pytest.approx(np.zeros(8), abs=1e-9)


def test_profiles_show_many_columns_as_heatmap():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 15)) + 4 * (np.arange(100) % 2)[:, None]
    model = gm.Mixture(2, covariance_type="diag", n_init=1, random_state=0).fit(X)
    ax = render_plot(plot.profiles, model)
    assert not ax.lines
    np.testing.assert_allclose([float(text.get_text()) for text in ax.texts], model.means_.T.ravel(), atol=0.01)
    assert plot.profiles(model, Figure().subplots(), max_rows=5).lines


@pytest.mark.parametrize(
    ("levels", "x_label", "offset"), [(["no", "yes"], "probability", 0), (["low", "mid", "high"], "mean response", 1)]
)
def test_profiles_show_one_row_per_binary_or_ordered_item(levels, x_label, offset):
    codes = np.random.default_rng(0).integers(len(levels), size=(3, 300))
    X = pl.DataFrame(np.take(levels, codes).tolist(), dict.fromkeys("abc", pl.Enum(levels)), orient="col")
    ax = render_plot(plot.profiles, gm.Mixture(1).fit(X))
    assert ax.get_xlabel() == x_label
    np.testing.assert_allclose(ax.lines[0].get_xdata(), codes.mean(axis=1) + offset, atol=0.01)


def test_imputed_ignores_values_that_remain_missing():
    table = pl.DataFrame({"answer": ["a", "b", None, None]})
    ax = render_plot(plot.imputed, table, pl.DataFrame({"answer": ["a", "b", "a", None]}), "answer")
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(2)


def test_bic_plots_each_candidate(mixture):
    assert render_plot(plot.bic, mixture).lines[0].get_ydata().tolist() == mixture.candidates_["bic"].to_list()


def test_ellipses_are_centered_on_class_means(mixture, X):
    outline = render_plot(plot.ellipses, mixture, X, *X.select(pl.col("^bill.*$")).columns).lines[0].get_xydata()
    np.testing.assert_allclose(outline[:-1].mean(axis=0), mixture.means_[0, :2], rtol=1e-3)


def test_missing_pattern_plot_labels_row_counts(X):
    assert [text.get_text() for text in render_plot(plot.holes, X).get_xticklabels()] == ["333", "9", "2"]


def test_imputed_plots_observed_and_imputed_proportions(mixture, X):
    completed = mixture.impute(X)
    assert sum(bar.get_width() for bar in render_plot(plot.imputed, X, completed, "sex").patches) == pytest.approx(2)
    assert render_plot(plot.imputed, X, [completed], "body_mass_g").get_xlabel() == "body_mass_g"


def test_tree_labels_every_node_and_leaf(decision_tree):
    assert len(render_plot(plot.tree, decision_tree).texts) == 7 + 4


def test_importances_start_with_largest(decision_tree):
    assert (
        render_plot(plot.importances, decision_tree).patches[0].get_width() == decision_tree.feature_importances_.max()
    )


def test_convergence_plots_em_history(mixture):
    assert render_plot(plot.convergence, mixture).lines[0].get_ydata().tolist() == mixture.history_.tolist()


def test_convergence_plots_monte_carlo_trace():
    estimate = gm.montecarlo.estimate(lambda rng, size: rng.random(size))
    assert render_plot(plot.convergence, estimate).lines[0].get_xdata()[-1] == 100_000


def test_dirichlet_plots_uniform_density():
    ax = render_plot(plot.dirichlet, gm.distributions.Dirichlet([1, 1, 1]))
    np.testing.assert_allclose(ax.collections[0].get_array(), 2)


@pytest.mark.parametrize("function", [plot.profiles, plot.bic, plot.flows, plot.curves, plot.convergence, plot.trace])
def test_plot_rejects_unsupported_model(function, decision_tree):
    with pytest.raises(gm.InputError, match="must be"):
        function(decision_tree)
