.PHONY: crds

crds: .venv/.product  ## Generate crds/, the chart's copy, docs/resources.md, and the demo's copy of the quickstart
	$(BIN)/python -m lakestream_operator.resources.crds
	{ echo '# Copied from examples/quickstart by `make crds`, so that an installed package has it.'; \
	  for file in examples/quickstart/*.yaml; do echo ---; grep -v '^ *#' $$file; done; \
	} > operator/lakestream_operator/cli/quickstart.yaml
