# Each target does its own set-up, in a virtual environment in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt

.PHONY: demo test lint bench constraints system-programs

demo: $(VENV)/.demo
	$(BIN)/seawall demo

test: $(VENV)/.dev system-programs
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(INSTALL) --group bench
	$(BIN)/python benchmarks/overhead.py

# Pins every package that the tests and benchmarks use to the newest version that fits.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--group bench --no-header --no-annotate --no-emit-package seawall pyproject.toml \
		--output-file constraints.txt

system-programs:
	@sh .ci/system-programs

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.demo: $(BIN)/uv pyproject.toml constraints.txt
	$(INSTALL) --editable ".[a2a]"
	touch $@

$(VENV)/.dev: $(BIN)/uv pyproject.toml constraints.txt
	$(INSTALL) --editable . --requirement pyproject.toml --all-extras --group dev
	touch $@
