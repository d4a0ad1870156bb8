"""Values of a discrete column that lie outside its fitted range."""

import numpy as np
import pytest

import gapmix as gm
from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema
from gapmix.data.encoding.encoder import encode_levels


def encode_new_values(levels, values, weights=()):
    """Encode `values` under the schema of a discrete column with the given `levels`, and return the codes."""
    schema = infer_schema(open_table(np.tile(levels, 10)[:, None]), "discrete")
    block = encode_levels(open_table(np.array(values)[:, None]), schema, [0], np.array(weights, dtype=float))
    return block.values[0, : len(values)].tolist()


@pytest.mark.parametrize(
    ("levels", "value", "code"), [([1, 2, 3], 9, 3), ([1, 2, 3], 0, 1), ([-1, 0, 1], 3, 3), ([-1, 0, 1], -9, 1)]
)
def test_encode_levels_warns_once_and_uses_nearest_level(levels, value, code):
    with pytest.warns(
        gm.GapmixWarning, match=f"1 value outside {levels[0]} to {levels[-1]}, such as {value}"
    ) as record:
        assert encode_new_values(levels, [value, levels[1], np.nan]) == [code, 2, 0]
    assert len(record) == 1


def test_encode_levels_ignores_interior_values_zero_weights_and_float32_rounding():
    assert encode_new_values([1, 2, 5], [1, 4, np.nan]) == [1, 3, 0]
    assert encode_new_values([1, 2, 3], [9, 2], weights=[0, 1]) == [3, 2]
    assert encode_new_values([0.1, 0.2, 0.3], np.float32([0.1, 0.3])) == [1, 3]
