"""Encoding of tables as blocks."""

import numpy as np
import pytest
from scipy import stats

from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema
from gapmix.data.encoding.encoder import encode_table


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float32, np.float64])
def test_encode_table_matches_numpy(dtype):
    rng = np.random.default_rng(0)
    n_rows = 700
    columns = [rng.choice([0, 3, 254], n_rows), rng.choice([1, 255], n_rows), rng.integers(100, size=n_rows)]
    X = np.column_stack(columns).astype(dtype)
    adapter = open_table(X)
    blocks = encode_table(adapter, infer_schema(adapter)).blocks
    for index in range(2):
        expected_codes = np.unique(X[:, index], return_inverse=True)[1] + 1
        np.testing.assert_array_equal(blocks["levels"].values[index, :n_rows], expected_codes)
    np.testing.assert_allclose(blocks["numbers"].values[0, :n_rows], stats.zscore(X[:, 2].astype(float)), atol=1e-12)
