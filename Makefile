PYTHON ?= python3
PROGRAMS ?= 2000
SEED ?= 100
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test fuzz lint bench

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n auto

fuzz: $(READY)
	FUZZ_PROGRAMS=$(PROGRAMS) FUZZ_SEED=$(SEED) \
		$(BIN)/python -m pytest -q -n auto tests/test_generated_programs.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: $(READY)
	$(BIN)/python benchmarks/race.py $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qiln needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
