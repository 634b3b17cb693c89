PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python
KERNEL := setup.py engine/lakestream/records/_kernel.pyx
WORKERS ?= 3

.PHONY: demo help test test-long lint format crds sink-matrix package-check test-ecosystem chaos fuzz bench \
  kind-up kind-down e2e helm-lint manifests lock clean

demo: .venv/.product  ## Run the quickstart on the embedded engine
	$(BIN)/lakestream demo

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-16s%s\n", $$1, $$2}' Makefile

test: .venv/.dev  ## Unit and integration tests; ARGS goes to pytest
	PYTHONHASHSEED=0 $(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m "not long" $(ARGS)

test-long: .venv/.dev  ## The slow ones that `make test` leaves out
	PYTHONHASHSEED=0 $(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m long $(ARGS)

lint: .venv/.dev  ## ruff, import-linter and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.dev  ## Sort imports and format the code
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

crds: .venv/.product  ## Generate crds/, the chart's copy, docs/reference/resources.md, and the demo's copy of the quickstart
	$(BIN)/python -m lakestream_operator.codegen.crds
	{ echo '# Copied from examples/quickstart by `make crds`, so that an installed package has it.'; \
	  for file in examples/quickstart/*.yaml; do echo ---; grep -v '^ *#' $$file; done; \
	} > operator/lakestream_operator/cli/quickstart.yaml

sink-matrix: .venv/.dev  ## Generate the matrix in docs/guides/tables.md from the sinks' capabilities
	$(BIN)/python -m lakestream_operator.codegen.sink_matrix

package-check: .venv/.dev  ## Build a wheel from the sdist, install it elsewhere and run the demo
	.ci/package-check

test-ecosystem: .venv/.dev  ## Apache Kafka, Connect, Debezium, Spark and Go clients as judges; needs java, mvn and go
	$(BIN)/pytest -q -n 2 --dist loadfile --timeout 900 tests/ecosystem $(ARGS)

SEEDS ?= 1
FAULTS ?= 25

chaos: .venv/.dev  ## Crash every step, and run real processes under FAULTS faults for each of SEEDS
	CHAOS_SEEDS="$(SEEDS)" CHAOS_FAULTS=$(FAULTS) $(BIN)/pytest -q -n 2 --dist loadgroup -rP tests/chaos $(ARGS)

FUZZ_SCALE ?= 100
FUZZ_SEED ?= 1

fuzz: .venv/.dev  ## The fuzzers, FUZZ_SCALE times as long as in `make test`
	FUZZ_SCALE=$(FUZZ_SCALE) FUZZ_SEED=$(FUZZ_SEED) $(BIN)/pytest -q --timeout 0 tests/fuzz $(ARGS)

bench: .venv/.dev  ## The benchmarks; needs java and mvn. ARGS names measures, TANSU=path adds that peer
	$(BIN)/python -m benchmarks $(if $(TANSU),--tansu "$(TANSU)") $(ARGS)

CHART := charts/lakestream-operator
HELM = $$($(BIN)/python -m tests.support.programs helm)

kind-up:  ## Run the quickstart on a kind cluster; needs docker, kind, kubectl and helm
	@for tool in docker kind kubectl helm; do \
	  command -v $$tool >/dev/null || { echo "make $@ needs $$tool on the PATH" >&2; exit 1; }; done
	kind get clusters | grep -qx lakestream || kind create cluster --config kind/cluster.yaml
	docker build --tag lakestream:dev .
	kind load docker-image --name lakestream lakestream:dev
	KUBE_CONTEXT=kind-lakestream kind/deploy.sh
	kubectl --context kind-lakestream apply -f kind/host-ports.yaml
	@echo "kind publishes those three ports on 127.0.0.1, so skip the port-forward commands."

kind-down:  ## Delete the kind cluster
	kind delete cluster --name lakestream

e2e: .venv/.dev  ## End-to-end tests on E2E_KUBE_CONTEXT, a cluster to spare that has lakestream:dev
	$(BIN)/pytest tests/e2e $(ARGS)

helm-lint: .venv/.dev  ## Lint the chart
	$(HELM) lint --strict --quiet $(CHART)
	$(HELM) lint --strict --quiet $(CHART) --set 'watchNamespaces={a,b},podMonitor.enabled=true'

manifests: .venv/.dev  ## Generate deploy/operator.yaml from the chart
	{ echo '# Generated from the chart by `make manifests`.'; \
	  $(HELM) template $(CHART) --namespace lakestream-system --set crds.install=false \
	  | grep -v -e '^# Source' -e '^$$'; } > deploy/operator.yaml

LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

lock: $(BIN)/uv  ## Pin dependencies after editing pyproject.toml
	$(LOCK) pyproject.toml --group dev -o requirements-dev.txt
	$(LOCK) pyproject.toml --constraint requirements-dev.txt -o requirements.txt

clean:  ## Remove the virtual environment and what was built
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
