import numba
import numpy as np
import pytest

from gapmix.jit import replay
from gapmix.jit.simd import exp, load_vector, log, replay_calls, store_vector


@pytest.mark.slow
def test_exp_and_log_match_numpy():
    @numba.njit(fastmath={"reassoc", "contract"})
    def apply_exp_and_log(values):
        for i in range(0, values.shape[1], 8):
            store_vector(values, (0, i), exp(load_vector(values, (0, i))))
            store_vector(values, (1, i), log(load_vector(values, (1, i))))

    inputs = np.stack([np.linspace(-299, 700, 8000), np.geomspace(1e-300, 1e300, 8000)])
    inputs[0, :3] = [-np.inf, -1e300, -301]
    inputs[1, 0] = 1.0
    outputs = inputs.copy()
    apply_exp_and_log(outputs)
    assert outputs[0, :3].tolist() == [0, 0, 0]
    np.testing.assert_allclose(outputs[0, 3:], np.exp(inputs[0, 3:]), rtol=1e-13)
    np.testing.assert_allclose(outputs[1], np.log(inputs[1]), rtol=1e-14)


def test_replay_calls_stops_at_kernel_that_raises():
    @numba.njit
    def increment_non_negative(values):
        if values[0] < 0:
            raise ValueError("negative")
        values[0] += 1

    first, second = np.zeros(1), np.zeros(1)
    with replay.record_calls() as graph:
        replay.call_kernel(increment_non_negative, first)
        replay.call_kernel(increment_non_negative, second)
    run_call_table = numba.njit(lambda calls: replay_calls(calls))
    assert not run_call_table(graph.to_call_table())
    first[0] = -1
    assert run_call_table(graph.to_call_table())
    assert second[0] == 1
