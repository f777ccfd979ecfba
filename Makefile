# Each target sets up its environment by itself.
#   make test TORCH=2.11.0        runs on another torch, in an environment of its own
#   make test-gpu PYTHON=python3  uses that interpreter as it is, and installs nothing
PINNED_TORCH := 2.13.0
CUDA_TORCH := 2.14.1
TORCH ?= $(PINNED_TORCH)
MARKS := not slow and not long
CLANG ?= clang++
ARM_TESTS := tests/ops/test_values.py tests/ops/test_layers.py tests/formulas/test_functions.py \
	tests/formulas/test_tensor_examples.py tests/products/test_values.py \
	$(foreach form,bits positions random_values scans,tests/forms/test_$(form).py)

VENV := $(if $(filter $(PINNED_TORCH),$(TORCH)),.venv,.venv-$(TORCH))
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/.installed
endif
TOOLS := $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))
CPP_SOURCES = $(shell find benchmarks codegen examples kernels templates tests -name generated -prune -o -path tests/golden -prune -o \
	\( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print)

export PYTHONPATH := $(CURDIR)/codegen:$(CURDIR)/generated

.PHONY: demo test test-ci test-all test-scalar test-asan test-llama test-gpu gpu-check test-cuda-build
.PHONY: test-cuda-code test-clang test-arm test-liger generate golden bench bench-gpu bench-cuda-model lint format clean

# On the level field of docs/performance.md, where neither side pays for page faults.
demo: $(ENVIRONMENT)
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=68719476736 OPWRIGHT_HUGE_PAGES=0 \
		$(PYTHON) examples/swish_gate/demo.py

# Bytecode spares each process that a test starts a second, even under PYTHONDONTWRITEBYTECODE.
# Kernels that are built together share the cost of their headers.
test: $(ENVIRONMENT)
	$(PYTHON) -m compileall -q codegen
	OPWRIGHT_CACHE_DIR=$${OPWRIGHT_CACHE_DIR:-build/cache} $(PYTHON) -m opwright build --no-stages
	$(PYTHON) -m pytest -n auto --maxprocesses 8 -m "$(MARKS)" $(ARGS)

# With the slow tests.
test-ci: MARKS := not long
test-ci: test

# With the long tests too, a random formula for each form of the language, and all nestings of loops.
test-all: MARKS :=
test-all: export ALL_NESTINGS = 1
test-all: export SWEEP_FORMULAS ?= 13
test-all: test

# The op tests on kernels without SIMD, as on a processor that torch has no vectors for.
test-scalar: export ATEN_CPU_CAPABILITY = default
test-scalar: $(ENVIRONMENT)
	OPWRIGHT_CACHE_DIR=$${OPWRIGHT_CACHE_DIR:-build/cache} $(PYTHON) -m opwright build
	$(PYTHON) -m pytest -n auto --maxprocesses 8 -k "not cuda_on_host" \
		tests/ops tests/formulas/test_tensor_*.py $(ARGS)

# The cache's keys leave out the compiler, so clang needs a cache of its own.
test-clang: export CXX = $(CLANG)
test-clang: export OPWRIGHT_CACHE_DIR = $(CURDIR)/build/cache-clang
test-clang: export TORCHINDUCTOR_CACHE_DIR = $(CURDIR)/build/inductor-clang
test-clang: $(ENVIRONMENT)
	$(PYTHON) -m opwright build --no-stages
	$(PYTHON) -m pytest -n auto --maxprocesses 8 -m "$(MARKS)" -k "not cuda_on_host" \
		tests/ops tests/kernels tests/formulas/test_tensor_*.py $(ARGS)

# Kernels for 64-bit Arm, under qemu. The first run downloads 3 GB, which is torch for Arm.
test-arm: export OPWRIGHT_CACHE_DIR = $(CURDIR)/build/cache-arm
test-arm: export TORCHINDUCTOR_CACHE_DIR = $(CURDIR)/build/inductor-arm
test-arm: build/arm/python
	$< -m opwright build --no-stages
	$< -m pytest -n auto --maxprocesses 8 -m "$(MARKS)" -k "not cuda_on_host" \
		$(ARM_TESTS) $(ARGS)

build/arm/python: tests/arm/install.sh | $(ENVIRONMENT)
	$< $(PYTHON) $(TORCH) build/arm

test-gpu: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n auto --maxprocesses 8 --device cuda -k "not cuda_on_host" \
		tests/ops tests/formulas $(ARGS)

# It uses the interpreter as it is, since a machine with a GPU may have no network.
gpu-check:
	$(if $(ENVIRONMENT),python3,$(PYTHON)) tests/gpu/run.py $(ARGS)

# Downloads the model, and compares examples/llama.py and a patched model with transformers on it.
test-llama: $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet accelerate peft
	$(PYTHON) -m pytest -m "not long" tests/examples/test_*.py tests/examples/t*_check.py \
		--llama HuggingFaceTB/SmolLM2-135M-Instruct $(ARGS)

# Compares examples/llm_ops with Liger's chunked losses, and with its kernels in Triton's interpreter.
test-liger: .venv-cuda/.installed
	.venv-cuda/bin/pip install --quiet --no-deps liger-kernel==0.8.7
	.venv-cuda/bin/python -m pytest tests/examples/liger_*.py $(ARGS)

# Builds the runtime and the CPU kernels with AddressSanitizer. Python is not built with it, so its
# library is preloaded, and the C++ one beside it so that it can intercept exceptions.
ASAN_LIBRARIES = $(foreach name,asan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))
test-asan: $(ENVIRONMENT)
	OPWRIGHT_CXXFLAGS="-fsanitize=address -fno-omit-frame-pointer -O1" \
	ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$(ASAN_LIBRARIES)" $(PYTHON) -m pytest \
		-n auto --maxprocesses 8 --capture=sys -k "not compile and not export" $(ARGS) \
		tests/ops/test_row_kernels.py tests/ops/test_layer_details.py tests/ops/test_layers.py \
		tests/ops/test_values.py tests/ops/test_inplace.py tests/ops/test_large.py \
		tests/cuda/test_tensor_formulas.py tests/formulas/test_tensor_examples.py \
		tests/runtime/sanitizer_check.py

# These two need nvcc, but no GPU. The first compiles, links and loads the CUDA kernels of some sample
# libraries, and reads the code of a few, for spills and wide loads. The second does both for all.
test-cuda-build: .venv-cuda/.installed
	.venv-cuda/bin/python -m pytest -n 2 -m "not long" tests/cuda/build_check.py \
		tests/cuda/code_check.py tests/cuda/model_check.py tests/gpu/features_check.py::test_a_triton_kernel

test-cuda-code: .venv-cuda/.installed
	ALL_KERNELS=1 .venv-cuda/bin/python -m pytest -n auto tests/cuda/build_check.py \
		tests/cuda/code_check.py

generate: $(ENVIRONMENT)
	$(PYTHON) -m opwright generate
	$(PYTHON) -m opwright docs > generated/opwright_ops.md

golden: $(ENVIRONMENT)
	$(PYTHON) -m pytest tests/generator/test_golden.py --update-golden

bench: $(ENVIRONMENT)
	$(PYTHON) benchmarks/run.py $(ARGS)

bench-gpu: $(ENVIRONMENT)
	$(PYTHON) benchmarks/run.py --device cuda --only calls kernels $(ARGS)

# It needs nvcc, and the disassembler that comes with a CUDA build of torch, but no GPU.
bench-cuda-model: .venv-cuda/.installed
	PYTHONPATH=$(PYTHONPATH):tests KINETO_LOG_LEVEL=6 .venv-cuda/bin/python -m cuda_model $(ARGS)

lint: $(ENVIRONMENT)
	$(TOOLS)ruff check
	$(TOOLS)ruff format --check
	$(TOOLS)mypy
	$(TOOLS)lint-imports
	@$(TOOLS)clang-format --dry-run --Werror $(CPP_SOURCES)

format: $(ENVIRONMENT)
	$(TOOLS)ruff check --fix-only
	$(TOOLS)ruff format
	@$(TOOLS)clang-format -i $(CPP_SOURCES)

clean:
	rm -rf build .venv .venv-*

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet torch==$(TORCH) -r requirements-dev.txt -e ".[llama]"
	touch $@

# One process uses it, so compiling all of torch's bytecode would not pay.
.venv-cuda/.installed: pyproject.toml
	python3 -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --no-compile torch==$(CUDA_TORCH) \
		hypothesis numpy pytest pytest-timeout pytest-xdist -e .
	touch $@
