# Every target sets up what it needs. PYTHON names the interpreter for a new environment.
PYTHON ?= python3
BIN := .venv/bin
# Python then compiles only the modules that are imported, and each of those only once.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Or each process that compiles would start another to try each of the CPU's instruction sets.
export TORCHINDUCTOR_VEC_ISA_OK = 1
C_DIR := src/gradrail/_targets/native/csrc
PYTEST := -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
# The tests that need no trainer, no JAX and no plots.
CORE_SUITE := src --ignore src/gradrail/integrations \
	tests/interop tests/backends tests/transforms tests/conformance \
	tests/tensors tests/core tests/derivative tests/optimizers tests/optim \
	tests/low_precision tests/sparse tests/test_arguments.py tests/test_layers.py \
	tests/test_testing.py
# The tests that start whole programs or trainers, which are slow.
WHOLE_PROGRAMS := tests/test_examples.py tests/test_docs.py tests/integrations src/gradrail/integrations
NO_PROGRAMS := $(addprefix --ignore ,$(WHOLE_PROGRAMS))

.PHONY: demo finetune test test-slow test-programs lint bench bench-peers docs dist sanitize test-packages \
	test-free-threaded test-floors test-core test-xla test-triton test-triton-ends

demo: .venv/.demo .venv/.built
	$(BIN)/python examples/demo.py

finetune: .venv/.dev .venv/.built build/bitsandbytes/.installed
	PYTHONPATH=$(CURDIR)/build/bitsandbytes $(BIN)/python examples/finetune.py $(ARGS)

# What is marked slow as a whole is not even collected here.
test: .venv/.dev .venv/.built
	$(BIN)/python $(PYTEST) $(NO_PROGRAMS) --ignore tests/conformance --ignore tests/test_against_optax.py \
		-m "not slow and not xla"

test-slow: .venv/.dev .venv/.built
	$(BIN)/python $(PYTEST) $(NO_PROGRAMS) -m slow

test-programs: .venv/.dev .venv/.built build/bitsandbytes/.installed
	$(BIN)/python $(PYTEST) $(WHOLE_PROGRAMS)

# The Triton backend without a GPU: compiled for three, and run by the interpreter.
test-triton: export PYTHONPATH = $(CURDIR)/build/triton
test-triton: .venv/.dev .venv/.built build/triton/.installed
	$(BIN)/python $(PYTEST) tests/triton/test_compiled.py
	TRITON_INTERPRET=1 $(BIN)/python $(PYTEST) tests/triton --ignore tests/triton/test_compiled.py \
		tests/conformance/test_contract.py tests/gpu/test_graphs.py -k "triton or test_graphs"

# Compiles them with the Triton of the oldest torch that the package admits, and of the newest ones.
TRITON_ENDS ?= 3.5.0 3.8.0 3.9.0
test-triton-ends: $(addprefix test-triton-,$(TRITON_ENDS))

test-triton-3.%: .venv/.dev .venv/.built
	$(INSTALL) --no-deps --upgrade --target build/triton-3.$* triton==3.$*
	PYTHONPATH=$(CURDIR)/build/triton-3.$* $(BIN)/python $(PYTEST) tests/triton/test_compiled.py

include gpu.mk

lint: .venv/.dev .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/.built
	$(BIN)/python -m benchmarks $(ARGS)

# The same, with DeepSpeed and bitsandbytes. The first compiles its kernel with g++ when it starts.
bench-peers: export PYTHONPATH = $(CURDIR)/build/peers
bench-peers: export PATH := $(CURDIR)/build/peers/bin:$(PATH)
bench-peers: build/peers/.installed bench

build/peers/.installed: requirements/peers.txt requirements/bitsandbytes.txt .venv/.dev
	rm -rf $(@D)
	$(INSTALL) --no-deps --no-build-isolation --target $(@D) -r requirements/peers.txt
	touch $@

docs: .venv/.dev .venv/.built
	$(BIN)/mkdocs build --strict

# The tests that reach the C code, on a separate build under AddressSanitizer and UBSan (gcc).
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED := tests/backends $(wildcard tests/core/test_fused_*.py) tests/core/test_random_chains.py \
	$(addprefix tests/transforms/test_,cautious.py copies.py global_norm.py) \
	$(addprefix tests/tensors/test_,aliasing.py applying.py operations.py trees.py) \
	$(addprefix tests/low_precision/test_,moments.py routes.py weights.py) \
	$(addprefix tests/sparse/test_,kernel.py together.py) \
	tests/interop/test_dropins.py tests/optimizers/test_meta_learning.py tests/derivative/test_rules.py
build/sanitized/.built: .venv/.dev $(shell find src -name '*.py' -o -path '*/csrc/*')
	rm -rf build/sanitized
	CC=gcc CFLAGS="$(SANITIZERS) -Wall -Wextra -Werror" LDFLAGS="$(SANITIZERS)" GRADRAIL_OPTIMIZATION=1 \
		$(BIN)/python setup.py -q build --build-lib build/sanitized --build-temp build/sanitized/tmp
	touch $@

sanitize: build/sanitized/.built
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32 PYTHONMALLOC=malloc PYTHONPATH=$(CURDIR)/build/sanitized \
		$(BIN)/python $(PYTEST) --capture=sys $(SANITIZED) \
		-m "not slow" -k "not per_leaf and not foreach and not fallback and not accelerator \
		and not sweep and not is_linear and not any_rule and not creep and not without_the_extension"

# The sdist and a manylinux wheel of the last commit. The wheel is built from the sdist.
DIST := dist
dist: .venv/.dev
	rm -rf $(DIST) build/dist
	git clone --quiet . build/dist/source
	$(BIN)/python -m build --quiet --outdir build/dist build/dist/source
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir $(DIST) build/dist/*.whl
	cp build/dist/*.tar.gz $(DIST)
	$(BIN)/twine check --strict $(DIST)/*

# Its builds are quick and their loops slow, so it keeps them out of dist/.
test-packages: .venv/.dev
	GRADRAIL_OPTIMIZATION=1 tests/packaging/check.sh $(BIN)/python

test-free-threaded:
	tests/packaging/free_threaded.sh

# The trainers' tests again, with the oldest versions that pyproject.toml admits in front.
test-floors: .venv/.dev .venv/.built
	rm -rf build/floors
	$(INSTALL) --no-deps --target build/floors -r requirements/floors.txt
	PYTHONPATH=$(CURDIR)/build/floors $(BIN)/python $(PYTEST) -p no:huggingface_hub \
		$(addprefix tests/integrations/test_,accelerate.py lightning.py transformers.py)

# The core suite on another Python or torch: make test-core PYTHON=python3.10 TORCH=2.9.0
TORCH ?= 2.13.0
CORE_ENV ?= .venv-$(notdir $(PYTHON))-$(TORCH)
test-core:
	$(PYTHON) -m venv $(CORE_ENV)
	$(CORE_ENV)/bin/pip install --quiet torch==$(TORCH) -r requirements/suite.txt --editable . \
		$(shell grep ^pytorch-optimizer requirements/dev.txt)
	$(CORE_ENV)/bin/python $(PYTEST) $(CORE_SUITE)

# torch_xla needs its own torch, and about 7 GB.
test-xla:
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch_xla==2.9.0 -r requirements/suite.txt --editable .
	PJRT_DEVICE=CPU .venv-xla/bin/python -m pytest -q -m xla tests/devices/test_xla.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: requirements/demo.txt requirements/core.txt | $(BIN)/python
	$(INSTALL) -r requirements/demo.txt
	touch $@

.venv/.dev: requirements/dev.txt requirements/bare.txt .venv/.demo
	$(INSTALL) -r requirements/dev.txt
	$(INSTALL) --no-deps -r requirements/bare.txt
	touch $@

build/triton/.installed build/bitsandbytes/.installed: build/%/.installed: requirements/%.txt | $(BIN)/python
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) -r $<
	touch $@

.venv/.built: pyproject.toml setup.py $(wildcard $(C_DIR)/*) | .venv/.demo
	rm -f $(C_DIR)/../_kernels*.so
	$(INSTALL) --no-deps --editable .
	touch $@
