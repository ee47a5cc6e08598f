PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SANITIZER ?= compute-sanitizer
KERNELS = $(shell find src tests -name '*.cu' -o -name '*.cuh')

.PHONY: bench test sanitize lint format

bench: $(VENV)/.plots
	$(BIN)/fp4kit bench $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

sanitize: export PYTHONPATH := src:tests
sanitize: $(VENV)/.dev
	$(BIN)/python tests/cuda/sanitize.py --precompile
	$(SANITIZER) --tool memcheck --error-exitcode 1 $(BIN)/python tests/cuda/sanitize.py $(ARGS)
	$(SANITIZER) --tool racecheck --error-exitcode 1 $(BIN)/python tests/cuda/sanitize.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

# One stamp per extra, written last, so that an interrupted install runs again. An environment whose pip does not
# start was never finished, and is made anew.
$(VENV)/.plots $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
