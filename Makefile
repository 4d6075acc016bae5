PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
CUDA_BIN := .venv-cuda/$(SCRIPTS)
FLOORS_BIN := .venv-floors/$(SCRIPTS)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The emulator needs a CUDA 13 build. On a P40 or a V100, run the scripts with the build that the README names.
CUDA_TORCH := torch==2.14.1
CORE_TESTS := tests/step/test_parity.py tests/step/test_optimizers.py tests/models/test_loading.py \
	tests/cli/test_interface.py tests/trainer/test_released_model.py tests/inference/test_decoding.py \
	tests/inference/test_scores.py tests/data/reading/test_tables.py tests/reports/test_page.py

# Tests start many interpreters, and each would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-quick test-slow test-cuda test-kernels test-floors gpu-check gpu-bundle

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
	$(BIN)/clang-format --dry-run --Werror tools/emulator/runtime/* src/snugtune/ops/kernels/c/*

test-quick: .venv/.installed-for-tests
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -m "not slow"

# What would take `test` past a quarter of an hour.
test-slow: .venv/.installed-for-tests
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -m slow

# On this machine's card, or else on emulated ones.
test-cuda: .venv-cuda/.installed
	$(CUDA_BIN)/python tools/test_cuda.py $(FLAGS)

# Compiles every Triton kernel for capability 7.5, 8.6, 8.9 and 9.0, on emulated cards.
test-kernels: .venv-cuda/.installed
	for gpu in T4 RTX3060 RTX4090 H100; do \
		$(CUDA_BIN)/python tools/emulator/emulate.py --gpu $$gpu --shapes -- python tests/kernel_calls.py || exit 1; \
	done

# The tests that lean most on other libraries, on the lowest versions that pyproject.toml allows.
test-floors: .venv-floors/.installed
	$(FLOORS_BIN)/pytest --quiet --disable-warnings --numprocesses 2 --dist loadgroup -m "not slow and not gpu" $(CORE_TESTS)

# Predicted against measured on this machine's card. FLAGS=--cpu needs no card.
ifeq ($(wildcard wheels),)
gpu-check: .venv-cuda/.installed
	@$(CUDA_BIN)/python benchmarks/gpu_check.py $(FLAGS)
else
gpu-check:
	@$(PYTHON) tools/offline.py benchmarks/gpu_check.py $(FLAGS)
endif

# The same check as one archive with a `wheels` folder, for a machine with no network.
gpu-bundle:
	$(PYTHON) tools/gpu_bundle.py $(FLAGS)

# The real Ollama, without which its test is skipped. The tests fetch llama.cpp as an export does.
# conda-forge's 0.24.0 crashes when it loads a model.
.tools/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge "ollama=0.20.7=cpu*"

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# Compiling only what is imported saves a minute.
.venv/.installed-for-tests: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --no-compile --editable ".[all,dev]"
	touch $@ .venv/.installed

# Apart, since it takes minutes and can run beside another environment's install.
.venv-cuda/.has-torch:
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/python -m pip install --quiet --no-compile $(CUDA_TORCH) >&2
	touch $@

.venv-cuda/.installed: pyproject.toml constraints.txt | .venv-cuda/.has-torch
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	$(CUDA_BIN)/python -m pip install --quiet --no-compile --constraint .venv-cuda/constraints.txt $(CUDA_TORCH) \
		--editable ".[all,dev,bench,fla]" >&2
	touch $@

.venv-floors/.installed: pyproject.toml tools/floors.py
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) tools/floors.py > .venv-floors/constraints.txt
	$(FLOORS_BIN)/python -m pip install --quiet --no-compile --constraint .venv-floors/constraints.txt \
		--editable ".[parquet,xlsx,quantize]" hypothesis pytest pytest-xdist
	touch $@
