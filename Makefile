PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench docs

# A whole run on drawn pictures, with scores before and after.
demo: $(VENV)/.installed
	$(BIN)/vlmtune demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Also the whole of each matrix that `make test` samples.
test-all: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m ""

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs a quiet machine. Pass options as ARGS="--repeats 1".
bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Rewrite the tables that the docs take from the code.
docs: $(VENV)/.installed-dev
	$(BIN)/python -m tests.docs.generated

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[all,dev]"
	touch $@

$(VENV)/.installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[bench]"
	touch $@
