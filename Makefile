PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
VLLM_VENV := .venv-vllm
VLLM_PIP := $(VLLM_VENV)/bin/python -m pip
SANITIZER ?= compute-sanitizer
# cuda-bindings probes the driver for functions that it may lack, and each miss would count as an error.
SANITIZER_OPTIONS := --error-exitcode 1 --report-api-errors no
CPU := src/fp4kit/backends/cpu
CPU_SOURCES := $(wildcard $(CPU)/kernels/*)
CPU_LIBRARY := $(CPU)/libkernels.abi3.so
CPU_BUILDS ?= avx2 portable
# Inductor spends its time in a compiler of its own, and calls the same operators as the other compile tests.
CPU_SUITE := tests/cpu tests/faults tests/formats tests/moe tests/ops tests/tasks -k 'not inductor'
CHECKS := -fsanitize=address,undefined -fno-sanitize-recover=all
# torch's oldest CUDA builds bring this NVRTC.
OLD_NVRTC := 12.6
CUDA12 := $(abspath $(VENV))/cuda-$(OLD_NVRTC)
# The MI355X leaderboard's runner has this Triton, and so does the oldest torch.
OLD_TRITON := 3.6
TRITON36 := $(abspath $(VENV))/triton-$(OLD_TRITON)
KERNELS = $(shell find src tests -name '*.cu' -o -name '*.cuh') $(CPU_SOURCES)

# The tests start many interpreters, and each would spend half a minute compiling vLLM's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench test test-fallbacks test-cuda12 test-triton36 test-vllm sanitize sanitize-cpu lint format

bench: $(VENV)/.plots
	$(BIN)/fp4kit bench $(ARGS)

test: $(CPU_LIBRARY)
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-fallbacks: $(CPU_LIBRARY)
	$(BIN)/python -m pytest --numprocesses 2 --cpu=portable $(CPU_SUITE) $(ARGS)
	$(BIN)/python -m pytest --numprocesses 2 --cpu=reference $(CPU_SUITE) $(ARGS)

# The library is preloaded, because the bindings would otherwise take the one that torch has loaded.
test-cuda12: $(CUDA12)/.installed
	PYTHONPATH=$(CUDA12) LD_PRELOAD=$(CUDA12)/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 FP4KIT_TEST_NVRTC=$(OLD_NVRTC) \
		$(BIN)/python -m pytest --numprocesses 2 tests/cuda/test_cuda12.py $(ARGS)

test-triton36: $(TRITON36)/.installed $(CPU_LIBRARY)
	PYTHONPATH=$(TRITON36) $(BIN)/python -m pytest --numprocesses 2 tests/tasks/test_entries.py $(ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest --numprocesses 2 tests/vllm_plugin $(ARGS)

sanitize: export PYTHONPATH := src:tests
sanitize: $(VENV)/.dev
	$(BIN)/python tools/sanitize.py --precompile
	$(SANITIZER) $(SANITIZER_OPTIONS) --tool memcheck $(BIN)/python tools/sanitize.py $(ARGS)
	$(SANITIZER) $(SANITIZER_OPTIONS) --tool racecheck $(BIN)/python tools/sanitize.py $(ARGS)
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) $(SANITIZER_OPTIONS) --tool $$tool \
			$(BIN)/python -m pytest -m gpu tests/cuda/test_gates_and_groups.py || exit; \
	done

# Python has no sanitizer of its own, so the runtime is loaded first, with the C++ one whose exceptions it intercepts.
sanitize-cpu: $(VENV)/.dev
	rm -rf build/sanitized
	CFLAGS='-g $(CHECKS)' LDFLAGS='$(CHECKS)' $(BIN)/python setup.py --quiet build --build-base build/sanitized \
		--build-lib build/sanitized/lib
	for build in $(CPU_BUILDS); do \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest --capture=sys -o pythonpath='build/sanitized/lib tests' \
			--cpu=$$build $(CPU_SUITE) $(ARGS) || exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

# Unlike pip, this shows the compiler's messages. Without a compiler it warns, and the tests run on the reference.
$(CPU_LIBRARY): setup.py $(CPU_SOURCES) | $(VENV)/.dev
	$(BIN)/python setup.py --quiet build_ext --inplace --force

# These lie in a folder of their own, since the environment's torch needs its own versions.
$(CUDA12)/.installed: | $(VENV)/.dev
	rm -rf $(CUDA12)
	$(BIN)/python -m pip install --target $(CUDA12) --no-warn-conflicts 'cuda-bindings==12.9.*' \
		'nvidia-cuda-nvrtc-cu12==$(OLD_NVRTC).*'
	touch $@

$(TRITON36)/.installed: | $(VENV)/.dev
	rm -rf $(TRITON36)
	$(BIN)/python -m pip install --target $(TRITON36) --no-deps --no-compile 'triton==$(OLD_TRITON).*'
	touch $@

# This environment may have no setuptools, so installing again is how it gets changed kernels.
$(VENV)/.plots: setup.py $(CPU_SOURCES)

# One stamp per extra, written last, so that an interrupted install runs again. An environment whose pip does not
# start was never finished, and is made anew.
$(VENV)/.plots $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@

# vLLM's own requirements are gigabytes of CUDA libraries, so it is installed without them and then given the others.
# Triton comes with one of those, and would make vLLM look for a driver. Only what the tests import gets compiled.
$(VLLM_VENV)/.vllm: tests/vllm_plugin/requirements.py
	$(VLLM_PIP) --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear $(VLLM_VENV)
	$(VLLM_PIP) install --quiet --no-compile --no-deps vllm==0.35.0
	$(VLLM_VENV)/bin/python tests/vllm_plugin/requirements.py > $(VLLM_VENV)/requirements.txt
	$(VLLM_PIP) install --quiet --no-compile --no-warn-conflicts --requirement $(VLLM_VENV)/requirements.txt \
		torch==2.13.0 hypothesis pytest pytest-xdist
	$(VLLM_PIP) uninstall --quiet --yes triton
	touch $@

# This step stands apart because it builds in the checkout, which two installs cannot do at once.
$(VLLM_VENV)/.installed: $(VLLM_VENV)/.vllm pyproject.toml setup.py $(CPU_SOURCES)
	$(VLLM_PIP) install --quiet --no-compile --no-warn-conflicts --editable .
	touch $@
