import subprocess
import sys


def test_cli_import_loads_no_numerical_library():
    script = "import sys, gapmix.cli; print({'numpy', 'numba', 'sklearn', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_fit_command_imports_no_unused_package(penguins_file):
    script = f"""
import sys, gapmix.cli
gapmix.cli.main(["fit", {str(penguins_file)!r}, "-k", "2", "--starts", "1"])
print({{"gapmix.analysis", "gapmix.imputation", "gapmix.trees", "matplotlib", "pandas"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "set()"
