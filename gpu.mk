# The tests and timings on a GPU, for a machine that has torch and Triton but no package index.

.PHONY: gpu-wheels gpu-install gpu test-gpu-offline

# On an ordinary machine: gathers the wheels for the other one's Python and processor.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
WHEELS := build/wheels
DOWNLOAD = $(PYTHON) -m pip download --quiet --only-binary :all: --dest $(WHEELS) \
	--python-version $(GPU_PYTHON) \
	$(foreach libc,2014 _2_17 _2_27 _2_28,--platform manylinux$(libc)_$(GPU_ARCH))

gpu-wheels:
	rm -rf $(WHEELS)
	$(DOWNLOAD) -r requirements/gpu.txt
	$(DOWNLOAD) --no-deps $(shell grep ^torchopt requirements/core.txt)
	test "$$(du -sm $(WHEELS) | cut -f1)" -lt 50

# The rest use the torch of PYTHON, and leave its environment as it is. DEVICE=cpu is the dry run.
DEVICE ?= cuda
OUT ?= out/gpu
SITE := build/gpu/site
GPU_RUN = PYTHONPATH=$(CURDIR)/$(SITE):$$PYTHONPATH PYTHONUNBUFFERED=1 \
	$(if $(DRY),TRITON_INTERPRET=1)
DRY = $(filter cpu,$(DEVICE))

$(SITE)/.installed: $(wildcard $(WHEELS)/*.whl)
	$(if $^,,$(error $(WHEELS) is empty; run `make gpu-wheels` where there is a package index))
	rm -rf $(SITE)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(SITE) $^
	touch $@

gpu-install: $(SITE)/.installed
	$(GPU_RUN) $(PYTHON) -c "import torch, triton; assert torch.$(DEVICE).is_available(), 'no GPU'"
	$(GPU_RUN) $(PYTHON) setup.py -q build --build-lib $(SITE) --build-temp build/gpu/tmp
	$(GPU_RUN) $(PYTHON) -c "from gradrail._targets.native import MISSING; assert not MISSING, MISSING"

# The parts, most valuable first. Each has tests, and perhaps tables of benchmarks/gpu.py.
GPU_PARTS := $(addprefix gpu-,first low-precision graphs muon kernels factories rest)
gpu-first: TESTS = tests/gpu/test_first.py
gpu-first: TABLES = step
gpu-low-precision: TESTS = tests/triton/test_low_precision.py
gpu-low-precision: TABLES = low_precision
gpu-graphs: TESTS = tests/gpu/test_graphs.py
gpu-graphs: TABLES = graphs
gpu-muon: TESTS = tests/gpu/test_muon.py
gpu-muon: TABLES = orthogonalizing
gpu-kernels: TESTS = $(addprefix tests/triton/test_,kernels.py random_chains.py classes.py)
gpu-factories: TESTS = tests/gpu/test_factories.py
gpu-rest: TESTS = tests/gpu/test_steps.py
gpu-rest: TABLES = clip other_routes

# The limits keep a part under eight minutes. On an interrupt, pytest still reports its failures.
WITHIN = $(GPU_RUN) timeout --signal INT --kill-after 10
# The machine's own plugins stay out, since a warning from one would be an error.
GPU_TESTS = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(WITHIN) $(if $(TABLES),220,400) \
	$(PYTHON) -m pytest -p xdist.plugin -p pytest_timeout -v --tb short $(TESTS) \
	$(if $(DRY),--one-case,--numprocesses auto --maxprocesses 8)
GPU_TABLES = $(WITHIN) 170 $(PYTHON) -m benchmarks.gpu $(TABLES) --device $(DEVICE)

.PHONY: $(GPU_PARTS)
$(GPU_PARTS): SHELL := bash -o pipefail
$(GPU_PARTS): gpu-install
	mkdir -p $(OUT)
	$(GPU_TESTS) 2>&1 | tee $(OUT)/$@.txt; tested=$$?; \
		$(if $(TABLES),$(GPU_TABLES) 2>&1 | tee --append $(OUT)/$@.txt &&) exit $$tested

# A part that fails does not cost the others their turn.
gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

test-gpu-offline: build/triton/.installed
	tests/packaging/offline.sh $(PYTHON)
