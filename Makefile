PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Tests start many interpreters, and each would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-quick test-slow gpu-check

demo: .venv/.installed
	$(BIN)/snugtune train examples/sql.yaml

# mypy keeps only one core busy, so it runs beside the tests.
test: .venv/.installed-for-tests
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: .venv/.installed-for-tests
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -m "not slow"

# What would take `test` past a quarter of an hour.
test-slow: .venv/.installed-for-tests
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -m slow

# The `gpu` tests, then predicted against measured on this machine's card. FLAGS=--cpu needs no card.
gpu-check: .venv/.installed-for-tests
	@$(INSTALL) --editable ".[bench]"
	@$(BIN)/python benchmarks/gpu_check.py $(FLAGS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# Compiling only what is imported saves a minute.
.venv/.installed-for-tests: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --no-compile --editable ".[all,dev]"
	touch $@ .venv/.installed
