"""Model files and manual examples of past releases keep working. Never rewrite the files that these tests read."""

import json
import math
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gapmix as gm
from docs.execute_examples import execute_page
from tests import estimator_cases
from tests.released import cases

DIRECTORY = Path(__file__).parent


def get_test_id(path):
    return f"{path.parents[1].name}-{path.stem}"


def assert_contains_recorded(actual, recorded, location):
    """Assert that `actual` equals `recorded`, except that dicts in `actual` may have additional keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_contains_recorded(actual[key], value, f"{location}.{key}")
    elif isinstance(recorded, list):
        for index, pair in enumerate(zip(actual, recorded, strict=True)):
            assert_contains_recorded(*pair, f"{location}[{index}]")
    elif isinstance(recorded, float):
        assert math.isclose(actual, recorded, rel_tol=1e-9, abs_tol=1e-9), (location, actual, recorded)
    else:
        assert actual == recorded, location


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rows with missing values:gapmix.GapmixWarning")
@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("version_*/made_up/*.gapmix")), ids=get_test_id)
def test_load_reproduces_recorded_results_before_and_after_resaving(path, tmp_path):
    case = cases.read_recorded_results(path.parent)[path.stem]
    gm.save(gm.load(path), tmp_path / path.name)
    for file in (path, tmp_path / path.name):
        assert_contains_recorded(cases.collect_results(gm.load(file), case["container"]), case["answers"], path.stem)


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("version_*/penguins/*.gapmix")), ids=get_test_id)
def test_load_reproduces_recorded_penguin_predictions(path, penguins):
    X = penguins.drop("species", "year")
    expected = json.loads(path.with_name("answers.json").read_text())
    actual = estimator_cases.compute_outputs(gm.load(path), X[1::58].vstack(X[3]))
    np.testing.assert_allclose(actual, expected[path.stem], atol=1e-6)


def test_version_2_files_contain_every_tag_of_the_format():
    tags = set()
    for path in DIRECTORY.glob("version_2/made_up/*.gapmix"):
        with zipfile.ZipFile(path) as archive:
            tags.update(re.findall(r'"(?:record|estimator)": ?"(\w+)"', archive.read("gapmix.json").decode()))
    assert tags == set((DIRECTORY / "version_2" / "tags.txt").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(DIRECTORY.glob("version_*/manual/*.md")), ids=get_test_id)
def test_released_manual_examples_run(page):
    assert execute_page(page) > 0
