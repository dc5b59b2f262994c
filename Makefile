# Each target sets up what it needs in .venv, and again when pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench figures

demo: .venv/core
	$(BIN)/dagnorm demo

# One thread for each worker: more only fight over the cores.
test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails the build, a broken link or anchor included. -E reads every page again.
docs: .venv/docs
	$(BIN)/sphinx-build -E --fail-on-warning --quiet --conf-dir docs . build/site
	@echo "The manual is at build/site/index.html"

bench: .venv/bench
	$(BIN)/python benchmarks/run.py $(PARTS)

figures: .venv/core
	$(BIN)/python -m experiments

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[torch]"
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ .venv/core

.venv/docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[docs]"
	touch $@

.venv/bench: .venv/dev
	$(BIN)/pip install --quiet -e ".[bench]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('dagnorm needs Python 3.11 or later: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
