.PHONY: sink-matrix

sink-matrix: .venv/.dev  ## Generate the matrix in docs/tables.md from the sinks' capabilities
	$(BIN)/python -m tests.unit.tables.matrix
