BENCH := $(BIN)/python -m benchmarks

.PHONY: bench
bench: .venv/.dev  ## The engine's and the tables' figures; TANSU=path adds the peer's
	$(BENCH).engine $(if $(TANSU),--tansu "$(TANSU)")
	for format in json avro protobuf; do $(BENCH).materialization throughput --format $$format || exit; done
	$(BENCH).materialization freshness --interval 5
