"""gapmix inspect."""


def test_inspect_reports_missing_counts_and_littles_test(run_command, run_json, penguins_csv):
    assert run_json("inspect", penguins_csv)["holes"]["sex"] == 11
    assert "Little's test" in run_command("inspect", penguins_csv).out
