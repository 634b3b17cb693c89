.PHONY: crds

crds: .venv/.product  ## Generate crds/ and docs/resources.md from the models
	$(BIN)/python -m lakestream_operator.resources.crds
