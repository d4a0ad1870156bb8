"""The scripts in examples/ produce correct results."""

import re

import pytest

from examples import digits, dna


def test_dna_probability_is_the_product_of_base_frequencies():
    assert dna.compute_probability("TATAAA") == pytest.approx(0.8 * 0.9 * 0.9 * 0.9 * 0.8 * 0.8)
    assert dna.compute_probability("CATNNN") == pytest.approx(0.1 * 0.9 * 0.9)


@pytest.mark.slow
def test_digits_recovers_the_class_proportion_and_saves_a_figure(tmp_path, capsys):
    digits.main(tmp_path / "digits.png")
    *_, true_percent, _, _, informative_percent = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert informative_percent == pytest.approx(true_percent, abs=2)
    assert (tmp_path / "digits.png").stat().st_size > 10_000
