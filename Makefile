PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
export PATH := $(BIN):$(PATH)

.PHONY: install demo test lint export outputs lab docs benchmark check-install

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	mkdir -p runs
	$(BIN)/papermill nbs/run_task.ipynb runs/demo.ipynb -p task demo --no-progress-bar --log-level ERROR
	$(BIN)/rslr run --task demo --method source_only
	@echo "The report, with figures, is runs/demo.ipynb"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python scripts/check_export.py
	$(BIN)/rslr tables --check
	$(BIN)/python scripts/outputs.py --check

# The workers run side by side, so each gets one thread. Notebooks write runs beside themselves, so they run on a copy.
test: export OMP_NUM_THREADS = 1
test: export OPENBLAS_NUM_THREADS = 1
test: lint
	copy=$$(mktemp -d) && trap 'rm -rf $$copy' EXIT && cp -R nbs results settings.ini $$copy && cd $$copy && \
	RSLR_CACHE=$$copy/cache RSLR_DATA=$$copy/data RSLR_DOWNLOAD=0 $(BIN)/nbdev_test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

export: install
	$(BIN)/ruff format nbs
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# Runs the notebooks that have changed. `make outputs ALL=1` runs every one.
outputs: export
	$(BIN)/python scripts/outputs.py $(if $(ALL),--all)
	$(BIN)/nbdev_clean

lab: install
	$(BIN)/jupyter lab nbs/index.ipynb

# Needs Quarto. nbdev_docs writes the index over README.md, so it runs on a copy.
docs: install
	copy=$$(mktemp -d) && trap 'rm -rf $$copy' EXIT && cp -R nbs rslr results settings.ini pyproject.toml README.md $$copy && \
	(cd $$copy && $(BIN)/nbdev_docs) && rm -rf _docs && mv $$copy/_docs _docs

benchmark: install
	$(BIN)/python -m benchmarks

check-install: install
	scripts/check_install.sh
