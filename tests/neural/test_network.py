"""The multilayer perceptron."""

import numpy as np
import polars as pl

import gapmix as gm
from gapmix.linear.design import PADDING_INPUT
from gapmix.neural.network import NetworkArchitecture, OutputHead, run_backward_pass
from tests.helpers import make_mixed_table
from tests.linear.references import build_design, compute_finite_differences


def test_run_backward_pass_matches_finite_differences():
    rng = np.random.default_rng(0)
    design = build_design(make_mixed_table(30, n_numeric=1)[0][:, :2])
    architecture = NetworkArchitecture(design.n_inputs, [5, 4, 5])
    rows = np.arange(30)
    heads = [
        OutputHead(slice(0, 3), rng.integers(3, size=30), rng.random(30)),
        OutputHead(slice(3, 5), rng.integers(2, size=30), (rows % 2).astype(float)),
    ]

    def compute_loss_and_gradient(parameters):
        layers = architecture.unpack_layers(parameters.copy())
        layers[0][PADDING_INPUT] = 0
        gradient = np.zeros_like(parameters)
        return run_backward_pass(layers, design, heads, rows, 1.0, architecture.unpack_layers(gradient)), gradient

    point = rng.normal(size=architecture.n_parameters)
    expected = compute_finite_differences(lambda x: compute_loss_and_gradient(x)[0], point)
    np.testing.assert_allclose(compute_loss_and_gradient(point)[1], expected, atol=1e-5)


def test_neural_net_learns_an_interaction_of_a_categorical_and_a_numeric_column():
    rng = np.random.default_rng(0)
    X = pl.DataFrame({"side": rng.choice(["l", "r"], 2000), "income": rng.normal(5e4, 1e4, 2000)})
    y = (X["side"] == "l") ^ (X["income"] > 5e4)
    model = gm.NeuralNetClassifier((20, 10), random_state=0).fit(X[:1500], y[:1500])
    assert model.score(X[1500:], y[1500:]) > 0.97
