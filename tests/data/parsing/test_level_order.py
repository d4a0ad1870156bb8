"""Inference of the order of levels from their names."""

import numpy as np
import pytest

from gapmix.data.parsing.level_order import infer_level_order


@pytest.mark.parametrize(
    "names",
    [
        "Q4 2023|Q1 2024|Q2 2024",
        "2023 Q4|2024 Q1|2024 Q2",
        "baseline|2 weeks|3 months|1 year",
        "day -7|day 0|day 3",
        "wave-1|wave-2|wave-10",
        "under $500|$500-999|$1,000-2,499|$2,500+",
        "<18|18 - 24|25 -34|35 to 64|65 or older",
        "0|1-2|3-5|more than 5",
        "less than 1 year|1-5 years|over 5 years",
        "$500|$2k|$10k",
        "1 - never|2 - 3 times a year|3 - once a month",
        "1. 0-5 years|2. 6-10 years|3. more",
        "1 low|2 fair|3 high",
        "1st|2nd|3rd|10th",
        "-2|-1|0|1.5",
    ],
)
def test_infer_level_order_sorts_by_quantity(names):
    shuffled = np.random.default_rng(1).permutation(names.split("|")[::-1]).tolist()
    assert [shuffled[index] for index in infer_level_order(shuffled)] == names.split("|")


@pytest.mark.parametrize(
    "names",
    [
        "15 Jan|3 Feb|20 Mar",
        "15/01|03/02|20/03",
        "5 times a year|2 times a month|1 time a week",
        "500 g|2 kg|5 kg",
        "pre 2|post 1|post 3",
    ],
)
def test_infer_level_order_returns_none_for_incomparable_numbers(names):
    assert infer_level_order(names.split("|")) is None
