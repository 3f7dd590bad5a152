PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint docs installed benchmark calibration

run: $(VENV)/.run
	$(BIN)/trojbench run --attack utt --defense topo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# The built wheel and the example plugin, run from an empty folder.
installed: $(VENV)/.dev
	.ci/installed $(BIN)/python

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# DATA names a folder that holds the data sets. Without it they are downloaded.
calibration: $(VENV)/.run
	$(BIN)/python -m calibration $(if $(DATA),--data-dir $(DATA))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.run
