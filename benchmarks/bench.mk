BENCH := $(BIN)/python -m benchmarks

.PHONY: bench
bench: .venv/.dev  ## The engine's and the tables' figures; TANSU=path adds the peer's
	$(BENCH).engine $(if $(TANSU),--tansu "$(TANSU)")
	$(BENCH).materialization
