.PHONY: kind-up kind-down e2e helm-lint manifests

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

kind-down:
	kind delete cluster --name lakestream

e2e: .venv/.dev  ## End-to-end tests on E2E_KUBE_CONTEXT, a cluster to spare that has lakestream:dev
	$(BIN)/pytest tests/e2e $(ARGS)

helm-lint: .venv/.dev
	$(HELM) lint --strict --quiet $(CHART)
	$(HELM) lint --strict --quiet $(CHART) --set 'watchNamespaces={a,b},podMonitor.enabled=true'

manifests: .venv/.dev  ## Generate deploy/operator.yaml from the chart
	{ echo '# Generated from the chart by `make manifests`.'; \
	  $(HELM) template $(CHART) --namespace lakestream-system --set crds.install=false \
	  | grep -v -e '^# Source' -e '^$$'; } > deploy/operator.yaml
