"""The manual's examples run, its links resolve, and it lists every public name."""

import re

import pytest

import gapmix as gm
from docs.execute_examples import PAGES, PROJECT_ROOT, execute_page

for_all_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.slow
@for_all_pages
def test_manual_examples_run(page):
    n_examples = len(re.findall(r"^```(?:python|sh)$", page.read_text(encoding="utf-8"), re.MULTILINE))
    assert execute_page(page) == n_examples


@for_all_pages
def test_manual_links_resolve(page):
    links = re.findall(r"\]\(([\w./-]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_reference_page_lists_every_public_name():
    text = (PROJECT_ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    names = [name for module in (gm, gm.analysis, gm.plot, gm.distributions, gm.montecarlo) for name in module.__all__]
    assert [name for name in names if f"`{name}`" not in text] == []
