import io
import sys

import pytest

import gapmix as gm
from gapmix.utils import progress


@pytest.mark.parametrize(
    ("is_terminal", "delay_seconds", "is_shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_show_progress_draws_only_for_long_fit_in_terminal(monkeypatch, penguins, is_terminal, delay_seconds, is_shown):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay_seconds)
    gm.Mixture(2, n_init=1, random_state=0).fit(penguins)
    assert ("Fitting Mixture" in stderr.getvalue()) == is_shown
    assert is_shown or not stderr.getvalue()
