PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin
READY := .venv/.ready
# Python compiles the few files that it imports when it first needs them, which is far quicker than compiling them all.
# It must be free to keep them, which many containers forbid, or every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt
QUARTO := $(or $(shell command -v quarto),.venv/quarto/bin/quarto)
export PATH := $(CURDIR)/$(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo lab export outputs docs quick test lint test-notebooks test-processes test-gpu coverage compare bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

# What training in a terminal needs: trainlab's dependencies, less those that the demo never imports. PESQ is built from
# source, and trainlab works without it.
.venv/.trains: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing trainlab into .venv. This happens once."
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| grep -vE '^(anywidget|fsspec|ipywidgets|jupyterlab|librosa|nbformat|numba|plotly|wandb)' > .venv/training.txt
	$(INSTALL) --requirement .venv/training.txt
	$(INSTALL) --quiet --no-deps --editable .
	$(INSTALL) --quiet pesq || echo "PESQ could not be built, so runs are ranked by STOI."
	touch $@

# The rest of trainlab's dependencies, and the extras that the tutorials use.
.venv/.runs: .venv/.trains
	$(INSTALL) --editable '.[asr,mesh,onnx]'
	touch $@

# Everything, with the tools and the libraries that the tests compare with.
setup: $(READY)

$(READY): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --quiet --editable '.[dev]'
	@# Apart, for the tests that need timm: beside a CPU build of torch, PyPI's torchvision breaks whatever imports it.
	$(INSTALL) --quiet --no-deps --upgrade --target .venv/timm timm torchvision
	@# Apart too: transformers and peft import these whenever they can, which is slow, and bitsandbytes then asks the hub for kernels.
	$(INSTALL) --quiet --no-deps --upgrade --target .venv/quantizers bitsandbytes torchao
	touch $@ .venv/.trains .venv/.runs

demo: .venv/.trains
	$(BIN)/trainlab train denoise $(ARGS)

lab: .venv/.runs
	$(BIN)/trainlab lab $(ARGS)

# After editing a notebook.
export: $(READY)
	$(BIN)/ruff format --quiet nbs tests tools
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# The stored outputs of every notebook that keeps them, or of those in ONLY.
outputs: $(READY)
	$(BIN)/python tools/outputs.py $(ONLY)
	$(BIN)/nbdev_clean

.venv/quarto/bin/quarto: | $(BIN)/python
	@command -v micromamba >/dev/null || { echo "make docs needs Quarto (quarto.org), or micromamba to install it."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/quarto --channel conda-forge quarto

docs: $(READY) $(QUARTO)
	$(BIN)/python tools/build_docs.py $(if $(filter .venv/%,$(QUARTO)),micromamba run --prefix $(CURDIR)/.venv/quarto) quarto

# For every day: the linters, and the notebooks that differ from the last commit.
quick: lint
	@for notebook in $$(git ls-files --modified --others --exclude-standard 'nbs/*.ipynb'; git diff --cached --name-only --diff-filter=d 'nbs/*.ipynb'); do \
		test ! -e $$notebook || OMP_NUM_THREADS=1 $(BIN)/nbdev_test --path $$notebook || exit; done

test: lint test-notebooks test-processes
	$(MAKE) test-gpu REHEARSE=1

# These tests compare with results on the CPU, so a GPU must not be chosen for them.
quick test test-notebooks test-processes coverage compare outputs: export CUDA_VISIBLE_DEVICES :=
# The key that signs their runs stays out of the user's home.
quick test test-notebooks coverage compare outputs bench: export XDG_DATA_HOME := $(CURDIR)/.venv/data

lint: $(READY)
	$(BIN)/ruff check nbs trainlab tests tools
	$(BIN)/ruff format --check nbs tests tools
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tests/check_export.py

# Tests often wait for a disk, a browser or another process, so three at a time keep two cores busy. Each gets one thread.
test-notebooks: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n_workers $(WORKERS)

test-processes: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder $(ARGS)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/accelerator --numprocesses 2 --dist worksteal

# It installs nothing, and uses .venv if there is one, or else the environment that it is called from.
# REHEARSE=1 runs it without a GPU.
test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	@test -n "$(REHEARSE)" || $(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU here.")'
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest tests/gpu --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)
	$(PYTHON) tests/benchmarks/bench_step.py $(if $(REHEARSE),--steps 3)

coverage: $(READY)
	$(BIN)/coverage erase
	OMP_NUM_THREADS=1 $(BIN)/coverage run tests/run_cells.py
	$(BIN)/coverage run -m pytest
	$(BIN)/coverage run -m pytest tests/accelerator
	$(BIN)/coverage run -m pytest tests/gpu
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --skip-covered --show-missing

compare: $(READY)
	$(BIN)/python tests/compare.py $(COMMIT)

# One after another: measure when nothing else runs.
bench: $(READY)
	@for script in tests/benchmarks/bench_$(or $(ONLY),*).py; do echo "== $$script"; $(BIN)/python $$script || exit; done
