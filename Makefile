PYTHON ?= python3
PROGRAMS ?= 20000
LONG_PROGRAMS ?= 200
SEED ?= 100
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready
CATALYST := .bench/consumer
FRAMEWORKS := .bench/frameworks
NEWEST := .bench/newest
# The tests of the language, of NumPy and of the API, less those that need JAX or PennyLane.
NEWEST_TESTS = $(shell grep -rLE --include='test_*.py' '^(import|from) (jax|pennylane)' \
	tests/trace tests/numpy tests/api | sort)
DEVICE_SUITE = $(FRAMEWORKS)/bin/python -m pytest -q --no-flaky-report --disable-warnings \
	-p no:cacheprovider $(FRAMEWORKS)/lib/*/site-packages/pennylane/devices/tests \
	--device qiln.qubit

.PHONY: demo test test-newest test-catalyst test-frameworks test-install expect fuzz lint bench

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# Many tests start a Python of their own, which is slow without bytecode.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto

# On the newest Python and NumPy. NEWEST_PYTHON= names an interpreter of your own.
test-newest: $(NEWEST)/.ready
	PYTHONDONTWRITEBYTECODE= $(NEWEST)/env/bin/python -m pytest -q -n auto $(NEWEST_TESTS)

# Catalyst pins its own JAX, so it has an environment of its own.
test-catalyst: $(READY) $(CATALYST)/.ready
	CATALYST_PYTHON=$(CATALYST)/bin/python $(BIN)/python -m pytest -q \
		tests/exporters/mlir/test_catalyst.py tests/interop/jax/test_hybrid_programs.py -k test_catalyst

# PennyLane's own suite for devices, without shots and with them, and the tests that need PyTorch.
test-frameworks: export PYTHONDONTWRITEBYTECODE=
test-frameworks: $(FRAMEWORKS)/.ready
	$(DEVICE_SUITE) --shots None
	$(DEVICE_SUITE) --shots 20000
	$(FRAMEWORKS)/bin/python -m pytest -q --no-flaky-report -k torch \
		tests/interop/frameworks tests/interop/pennylane/device

# Installs qiln outside the checkout, from its wheel and from git, and runs the demo.
test-install:
	PYTHON=$(PYTHON) .ci/install

# Rewrites the expected result in each tests/passes/*/*.qiln. Read the diff before you commit it.
expect: $(READY)
	RECORD_EXPECTATIONS=1 $(BIN)/python -m pytest -q tests/passes

fuzz: $(READY)
	QILN_DEBUG_ALLOCATOR=1 QILN_CACHE=0 FUZZ_SEED=$(SEED) FUZZ_EDGES=39 \
		FUZZ_PROGRAMS=$(PROGRAMS) FUZZ_LONG_PROGRAMS=$(LONG_PROGRAMS) \
		$(BIN)/python -m pytest -q -n auto tests/test_small_programs.py tests/test_mixed_programs.py \
		tests/test_generated_programs.py tests/test_loop_nests.py tests/numpy/test_edges.py \
		tests/transforms/test_singular_points.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: $(READY)
	$(BIN)/python benchmarks/race.py $(ARGS)

# qiln with what it needs to run. $(READY) adds the tools and the oracles of the tests.
$(INSTALLED): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qiln needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

$(NEWEST)/.ready: pyproject.toml .ci/newest
	.ci/newest $(NEWEST)
	touch $@

$(FRAMEWORKS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable '.[pennylane]' jax torch==2.13.0 hypothesis flaky pytest-mock pytest-benchmark
	touch $@

$(CATALYST)/.ready: Makefile
	$(PYTHON) -m venv $(CATALYST)
	$(CATALYST)/bin/python -m pip install --quiet --disable-pip-version-check \
		pennylane-catalyst==0.15.0 pennylane==0.45.1 pennylane-lightning==0.45.0 optax==0.2.9
	touch $@
