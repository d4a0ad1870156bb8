"""Reading of wide tables."""

import numpy as np
import pandas as pd
import pytest

import gapmix as gm
from gapmix.data.panel.wide import build_wide_layout


@pytest.mark.parametrize(
    "pattern", ["w{wave}_q{item}", "T{wave}_PHQ{item}", "q{item}_t{wave}", "t{item}_w{wave}", "time{wave}item{item}"]
)
def test_build_wide_layout_distinguishes_item_numbers_from_waves(pattern):
    names_by_item = [tuple(pattern.format(wave=wave, item=item) for wave in (1, 2)) for item in (1, 2, 3)]
    layout = build_wide_layout([*names for names in names_by_item], None, [], needs_distances=False)
    assert list(layout.columns.values()) == names_by_item


def test_build_wide_layout_requires_waves_for_named_waves_of_numbered_items():
    with pytest.raises(gm.InputError, match="list each wave's columns"):
        build_wide_layout(["pre_item1", "pre_item2", "post_item1", "post_item2"], None, [], needs_distances=False)


@pytest.mark.parametrize(
    ("first_levels", "second_levels", "expected"),
    [(["no", "yes"], ["No", "Yes"], ("no", "yes")), ([1, 2], ["1", "2", "refused"], (1, 2, "refused"))],
)
def test_wide_layout_matches_levels_across_waves(first_levels, second_levels, expected):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"mood_1": rng.choice(first_levels, 90), "mood_2": rng.choice(second_levels, 90)})
    assert gm.LatentTransition(1).fit(table).schema_["mood"].levels == expected


def test_growth_mixture_requires_numeric_times_in_waves():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {name: 10 + time + rng.normal(0, 0.1, 50) for name, time in zip("abc", (0, 3, 24), strict=True)}
    )
    model = gm.GrowthMixture(1, waves={"0": "a", "3": "b", "24": "c"}).fit(table)
    np.testing.assert_allclose(model.curves([0, 24]).ravel(), [10, 34], atol=0.1)
    with pytest.raises(gm.InputError, match="how far apart"):
        gm.GrowthMixture(1, waves={"baseline": "a", "3 months": "b", "24 months": "c"}).fit(table)
