PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint docs benchmarks

demo: $(VENV)/.package
	$(BIN)/perturbprop run data/demo.toml --out outputs/demo

test: $(VENV)/.dev
	$(BIN)/pytest -m "not hub and not browser and not slow"

test-all: $(VENV)/.dev
	$(BIN)/pytest -m "hub or browser or slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks all $(if $(TEXTS),--texts $(TEXTS))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@
