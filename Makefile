PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
export PATH := $(CURDIR)/$(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo lab export test lint test-notebooks test-processes coverage compare bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Apart, for the tests that need timm: beside a CPU build of torch, PyPI's torchvision breaks whatever imports it.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/timm timm torchvision
	touch $@

demo: $(READY)
	$(BIN)/trainlab train denoise $(ARGS)

lab: $(READY)
	$(BIN)/trainlab lab $(ARGS)

# After editing a notebook.
export: $(READY)
	$(BIN)/ruff format --quiet nbs tests
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

test: lint test-notebooks test-processes

lint: $(READY)
	$(BIN)/ruff check nbs trainlab tests
	$(BIN)/ruff format --check nbs tests
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tests/check_export.py

# Two notebooks at a time, so each gets one thread.
test-notebooks: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n_workers 2

test-processes: $(READY)
	$(BIN)/pytest
	$(BIN)/pytest tests/accelerator

coverage: $(READY)
	$(BIN)/coverage erase
	OMP_NUM_THREADS=1 $(BIN)/coverage run tests/run_cells.py
	$(BIN)/coverage run -m pytest
	$(BIN)/coverage run -m pytest tests/accelerator
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --skip-covered --show-missing

compare: $(READY)
	$(BIN)/python tests/compare.py $(COMMIT)

# One after another: measure when nothing else runs.
bench: $(READY)
	@for script in tests/benchmarks/bench_$(or $(ONLY),*).py; do echo "== $$script"; $(BIN)/python $$script || exit; done
