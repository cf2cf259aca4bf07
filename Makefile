PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
QUICK := tests/test_design.py tests/config tests/data tests/prototypes \
	tests/results/test_federations.py tests/results/test_frozen_runs.py \
	tests/results/test_measures.py tests/results/test_damage.py \
	tests/methods/test_numbers.py tests/privacy/test_noise.py \
	tests/federation/test_strategy.py tests/federation/test_private_names.py \
	tests/training/test_task_arithmetic.py

.PHONY: run test quick lowest lint docs install

run: install
	$(BIN)/fedsap run $(or $(ARGS),alone=true)

install: $(VENV)/.installed

test: lint docs
	sh tests/install-programs.sh $(BIN)
	$(BIN)/python -m compileall -q fedsap_app
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

quick: lint
	$(BIN)/pytest -n 2 --dist worksteal $(QUICK)

# The quick tests, under the lowest versions that pyproject.toml allows.
lowest: $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install -q --python $(VENV)/lowest --resolution lowest-direct -e '.[dp,heic,onnx]'
	$(BIN)/uv pip install -q --python $(VENV)/lowest pytest pytest-xdist openpyxl
	$(VENV)/lowest/bin/pytest -n 2 --dist worksteal $(QUICK) tests/classifier/test_classifier.py

# The manual as a site in site/. A broken link is an error.
docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build -q -E -W --keep-going docs site

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "FedSAP needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	@touch $@ $(VENV)/.installed
