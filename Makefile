PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python
KERNEL := setup.py engine/lakestream/records/_kernel.pyx
WORKERS ?= 3

.PHONY: demo test lint format lock clean

demo: .venv/.product  ## Run the quickstart on the embedded engine
	$(BIN)/lakestream demo

test: .venv/.dev  ## Unit and integration tests; ARGS goes to pytest
	PYTHONHASHSEED=0 $(BIN)/pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

lint: .venv/.dev  ## ruff, import-linter and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

lock: $(BIN)/uv  ## Pin dependencies after editing pyproject.toml
	$(LOCK) pyproject.toml --group dev -o requirements-dev.txt
	$(LOCK) pyproject.toml --constraint requirements-dev.txt -o requirements.txt

clean:
	rm -rf .venv build engine/lakestream/records/*.so

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "Python 3.11 or later is needed; name one, as in: make demo PYTHON=python3.13")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.product: requirements.txt $(KERNEL) | $(BIN)/uv
	$(UV) -r requirements.txt
	$(UV) --no-deps --reinstall-package lakestream-operator --editable .
	touch $@

.venv/.dev: requirements-dev.txt .venv/.product
	$(UV) -r requirements-dev.txt
	touch $@

include $(wildcard kind/*.mk tests/*/*.mk benchmarks/*.mk)
