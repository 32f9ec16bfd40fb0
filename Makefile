PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# nnsight, a peer in the benchmarks, has no wheel for Python 3.15, and so runs in an environment of its own.
NNSIGHT_PYTHON ?= python3.14

.PHONY: demo test test-all lint docs benchmarks

demo: $(VENV)/.package
	$(BIN)/perturbprop run data/demo.toml --out outputs/demo

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not hub and not browser and not slow"

# Each process holds the pretrained models, which take about 5 GB.
test-all: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 2 --dist worksteal -m "hub or browser or slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.benchmarks .venv-nnsight/.installed
	$(BIN)/python -m benchmarks all $(if $(TEXTS),--texts $(TEXTS))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@

.venv-nnsight/.installed: constraints.txt
	$(NNSIGHT_PYTHON) -m venv .venv-nnsight
	.venv-nnsight/bin/pip install -c constraints.txt nnsight
	touch $@
