PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The test workers already use every core. Tests of threading set n_jobs explicitly.
ONE_THREAD = LOKY_MAX_CPU_COUNT=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# Bytecode is written for the modules that are used, when they are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint docs bench

demo: $(VENV)/installed-all
	$(BIN)/gapmix fit examples/penguins.csv -k 3 --ignore species,sex,year --report penguins.html
	@echo "Open penguins.html for the report."

test: $(VENV)/installed-dev
	$(ONE_THREAD) $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-quick: $(VENV)/installed-dev
	$(ONE_THREAD) $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-docs
	$(BIN)/python -m docs.execute_examples
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/site
	@echo "Open build/site/index.html."

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(CASES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
